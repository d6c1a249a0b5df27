"""Winograd's F(4x4, 3x3): a 3x3 convolution as three matmuls, with a quarter of the multiplications.

PyTorch's CPU kernels use direct convolution and already run near the processor's peak throughput, so only less
arithmetic helps. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016.

A convolution with dilation d is d x d undilated convolutions, each on a grid of every d-th location.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grounding_zoo.models.optimization.onednn import grouped_matmul, pack_groups

# The side of an output tile, and of the input patch that it depends on.
TILE_SIZE = 4
PATCH_SIZE = 6
# With infinity, the six interpolation points. They have less rounding error than 0, ±1, ±2.
INTERPOLATION_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
# With fewer channels, the transforms cost more than the matmuls save. With more, the feature maps are too small.
CHANNEL_RANGE = range(128, 513)
MAX_CHUNK_ELEMENTS = 2**21


class _Transforms(NamedTuple):
    """The transform matrices, for flattened squares."""

    input: Tensor  # (36, 36)
    kernel: Tensor  # (36, 9)
    output: Tensor  # (16, 36)


def is_winograd_eligible(conv: nn.Conv2d) -> bool:
    """Return whether ``conv`` is a 3x3 convolution with stride 1, "same" padding and channels in ``CHANNEL_RANGE``."""
    return (
        conv.in_channels in CHANNEL_RANGE
        and conv.out_channels in CHANNEL_RANGE
        and (conv.kernel_size, conv.stride, conv.groups, conv.padding_mode) == ((3, 3), (1, 1), 1, "zeros")
        and conv.padding == conv.dilation == (conv.dilation[0],) * 2
    )


@cache
def _get_transforms() -> _Transforms:
    def build_vandermonde(term_count: int) -> Tensor:
        finite = torch.vander(torch.tensor(INTERPOLATION_POINTS, dtype=torch.float64), term_count, increasing=True)
        return torch.cat([finite, torch.eye(term_count, dtype=torch.float64)[-1:]])

    transforms_1d = (build_vandermonde(PATCH_SIZE).inverse().T, build_vandermonde(3), build_vandermonde(TILE_SIZE).T)
    return _Transforms(*(torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in transforms_1d))


def transform_kernel(weight: Tensor, tile_count: int) -> Tensor:
    """Transform a (C_out, C_in, 3, 3) weight into 36 matrices, packed for a result of ``count_chunk_tiles``."""
    matrices = _get_transforms().kernel @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    return pack_groups(matrices.view(-1, *weight.shape[:2]), tile_count)


def count_chunk_tiles(features: Tensor, dilation: int) -> int:
    """Return the number of tiles in a full chunk of the (B, C, H, W) ``features``."""
    image_count, row_count = _compute_chunk_shape(features, dilation)
    return image_count * row_count * _count_tiles(features.shape[3], dilation) * dilation**2


@torch.library.custom_op("grounding_zoo::winograd", mutates_args=())
def conv2d(
    features: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, kernels: Tensor | None = None
) -> Tensor:
    """Compute a 3x3 convolution with stride 1 and "same" padding.

    Args:
        features: fp32 (B, C_in, H, W).
        weight: (C_out, C_in, 3, 3).
        bias: (C_out,).
        dilation: The dilation along both axes.
        kernels: A cached result of ``transform_kernel`` for ``weight``.

    Returns:
        Channels-last (B, C_out, H, W).
    """
    tile_count = count_chunk_tiles(features, dilation)
    if kernels is None:
        # Packing the kernels for one call is faster only with enough tiles.
        should_pack = 2 * features[:, 0].numel() >= TILE_SIZE**2 * features.shape[1]
        kernels = transform_kernel(weight, tile_count if should_pack else 0)
    output = _allocate_output(features, weight)
    for images, rows, patches in _iter_chunks(features, dilation):
        tiles = _apply_transform(_get_transforms().output, grouped_matmul(patches, kernels, tile_count))
        chunk = output[images, :, rows].permute(0, 2, 3, 1)
        image_count, height, width, channels = chunk.shape
        tiles = tiles.view(
            image_count, -1, dilation, _count_tiles(width, dilation), dilation, TILE_SIZE, TILE_SIZE, channels
        )
        tiles = tiles.permute(0, 1, 5, 2, 3, 6, 4, 7)
        needs_crop = chunk.numel() != tiles.numel()
        destination = tiles.new_empty(tiles.shape) if needs_crop else chunk.view(tiles.shape)
        torch.add(tiles, 0 if bias is None else bias, out=destination)
        if needs_crop:
            chunk.copy_(destination.flatten(4, 6).flatten(1, 3)[:, :height, :width])
    return output


@conv2d.register_fake
def _allocate_output(features: Tensor, weight: Tensor, *_: Any) -> Tensor:
    shape = features.shape[0], weight.shape[0], *features.shape[2:]
    return torch.empty(shape, device=features.device, memory_format=torch.channels_last)


@torch.library.custom_op("grounding_zoo::winograd_weight_gradient", mutates_args=())
def compute_weight_gradient(features: Tensor, grad_output: Tensor, dilation: int) -> Tensor:
    """Return the (C_out, C_in, 3, 3) weight gradient, by applying the transposed steps of ``conv2d`` in reverse."""
    transforms = _get_transforms()
    grad_kernels = features.new_zeros(PATCH_SIZE**2, grad_output.shape[1], features.shape[1])
    for images, rows, patches in _iter_chunks(features, dilation):
        tiles = _extract_windows(grad_output[images], rows, dilation, TILE_SIZE)
        grad_kernels.baddbmm_(_apply_transform(transforms.output.T, tiles).permute(1, 2, 0), patches.transpose(0, 1))
    grad_weight = (transforms.kernel.T @ grad_kernels.flatten(1)).view(3, 3, *grad_kernels.shape[1:])
    return _allocate_weight_gradient(features, grad_output, dilation).copy_(grad_weight.permute(2, 3, 0, 1))


@compute_weight_gradient.register_fake
def _allocate_weight_gradient(features: Tensor, grad_output: Tensor, dilation: int) -> Tensor:
    return features.new_empty(grad_output.shape[1], 3, 3, features.shape[1]).permute(0, 3, 1, 2)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.dilation = inputs[3]


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    features, weight = ctx.saved_tensors
    needs_grad = ctx.needs_input_grad
    return (
        conv2d(grad_output, weight.flip(2, 3).transpose(0, 1), None, ctx.dilation) if needs_grad[0] else None,
        compute_weight_gradient(features, grad_output, ctx.dilation) if needs_grad[1] else None,
        grad_output.sum((0, 2, 3)) if needs_grad[2] else None,
        None,
        None,
    )


conv2d.register_autograd(_compute_gradients, setup_context=_setup_context)


def _ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _count_tiles(length: int, dilation: int) -> int:
    return _ceil_divide(length, TILE_SIZE * dilation)


def _apply_transform(matrix: Tensor, windows: Tensor) -> Tensor:
    return matrix.expand(len(windows), -1, -1).bmm(windows)


def _compute_chunk_shape(features: Tensor, dilation: int) -> tuple[int, int]:
    """Return the numbers of images and of tile rows that fit in the CPU cache. Small images share a chunk."""
    batch_size, channels, height, width = features.shape
    row_count = _count_tiles(height, dilation)
    elements_per_row = PATCH_SIZE**2 * _count_tiles(width, dilation) * dilation**2 * channels
    max_rows = max(1, MAX_CHUNK_ELEMENTS // elements_per_row)
    max_images = max(1, max_rows // row_count)
    return _balance_chunk_size(max(1, batch_size), max_images), _balance_chunk_size(row_count, max_rows)


def _balance_chunk_size(item_count: int, max_size: int) -> int:
    return _ceil_divide(item_count, _ceil_divide(item_count, max_size))


def _iter_chunks(features: Tensor, dilation: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each chunk's image slice, row slice and transformed patches of shape (tiles, 36, C)."""
    images_per_chunk, rows_per_chunk = _compute_chunk_shape(features, dilation)
    row_count = _count_tiles(features.shape[2], dilation)
    row_height = TILE_SIZE * dilation
    for first_image, first_row in product(
        range(0, len(features), images_per_chunk), range(0, row_count, rows_per_chunk)
    ):
        images = slice(first_image, first_image + images_per_chunk)
        rows = slice(first_row * row_height, min(first_row + rows_per_chunk, row_count) * row_height)
        yield (
            images,
            rows,
            _apply_transform(_get_transforms().input, _extract_windows(features[images], rows, dilation, PATCH_SIZE)),
        )


def _extract_windows(features: Tensor, rows: slice, dilation: int, side: int) -> Tensor:
    """Return the zero-padded (tiles, side², C) windows of ``rows``: the tiles, or the patches around them."""
    margin = dilation * (side - TILE_SIZE) // 2
    width = features.shape[3]
    strip = features[:, :, max(rows.start - margin, 0) : rows.stop + margin].permute(0, 2, 3, 1)
    top = margin if rows.start == 0 else 0
    bottom = rows.stop - rows.start + 2 * margin - top - strip.shape[1]
    right = _count_tiles(width, dilation) * TILE_SIZE * dilation + margin - width
    strip = F.pad(strip, (0, 0, margin, right, top, bottom))
    grids = strip.unflatten(2, (-1, dilation)).unflatten(1, (-1, dilation))
    windows = grids.unfold(1, side, TILE_SIZE).unfold(3, side, TILE_SIZE)  # (B, rows, d, columns, d, C, side, side)
    return windows.movedim(5, -1).reshape(-1, side**2, features.shape[1])
