"""Bilinear sampling for deformable attention, deformable convolution and RoIAlign."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sum_bilinear_samples(
    maps: Tensor,
    group_index: Tensor | int,
    x: Tensor,
    y: Tensor,
    weights: Tensor | None = None,
    image_index: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Compute weighted sums of bilinear samples, with zero padding outside the feature maps.

    One ``embedding_bag`` call gathers and sums the four corners of all points, so no sample is materialized.

    Args:
        maps: (B, h, w, G, C) channels-last features, with G groups for each image.
        group_index: The group that each point samples. It broadcasts to ``x``.
        x: (N, ..., K) column coordinates of the K points of each sum. ``maps[:, i, j]`` is at y = i, x = j.
        y: (N, ..., K) row coordinates.
        weights: (N, ..., K) weights of the points. By default 1.
        image_index: (N,) image that each row of ``x`` samples. By default N = B, and row n samples image n.
        dtype: The dtype of the sums. Coordinates are always processed in fp32.

    Returns:
        An (N, ..., C) tensor.
    """
    batch_size, height, width, num_groups, channels = maps.shape
    left, right, left_weight, right_weight = _find_neighbors(x.float(), width)
    top, bottom, top_weight, bottom_weight = _find_neighbors(y.float(), height)
    if weights is not None:
        top_weight, bottom_weight = top_weight * weights, bottom_weight * weights
    image_index = torch.arange(batch_size, device=maps.device) if image_index is None else image_index
    base_index = (image_index.view(-1, *[1] * (x.dim() - 1)) * (height * width * num_groups) + group_index).int()
    rows = [
        (base_index + top * (width * num_groups), top_weight),
        (base_index + bottom * (width * num_groups), bottom_weight),
    ]
    columns = [(left * num_groups, left_weight), (right * num_groups, right_weight)]
    indices = torch.cat([row + column for row, _ in rows for column, _ in columns], dim=-1).flatten(0, -2)
    corner_weights = torch.cat([row * column for _, row in rows for _, column in columns], dim=-1).flatten(0, -2)
    sums = F.embedding_bag(
        indices, maps.reshape(-1, channels).to(dtype), mode="sum", per_sample_weights=corner_weights.to(dtype)
    )
    return sums.view(*x.shape[:-1], channels)


def _find_neighbors(positions: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the lower and upper index along one axis, and their interpolation weights, which are 0 outside."""
    floor = positions.detach().floor()
    # NaN positions must give valid indices, so that a diverged run is reported by its loss.
    lower = floor.nan_to_num().clamp_(-2, length).int()
    upper = lower + 1
    fraction = positions - floor
    clamped_lower, clamped_upper = lower.clamp(0, length - 1), upper.clamp(0, length - 1)
    return clamped_lower, clamped_upper, (1 - fraction) * (clamped_lower == lower), fraction * (clamped_upper == upper)
