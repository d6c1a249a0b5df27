"""DETR's two-dimensional sine position embedding."""

import math

import torch
from torch import Tensor

from grounding_zoo.errors import ZooError

TEMPERATURE = 10_000


def check_embedding_dim(channels: int) -> None:
    if channels % 4:
        raise ZooError(f"The sine position embedding needs model.width to be divisible by 4, not {channels}.")


def compute_sine_position_embedding(padding: Tensor, channels: int) -> Tensor:
    """Embed positions that are normalized to (0, 2 pi] over the unpadded image.

    Args:
        padding: (B, h, w) booleans, true at the padding.
        channels: The embedding dimension, a multiple of 4.

    Returns:
        A (B, channels, h, w) tensor. The first half of the channels encodes y, and the second half x.
    """
    is_valid = ~padding
    frequency_indices = torch.arange(channels // 4, device=padding.device)
    wavelengths = TEMPERATURE ** (frequency_indices / (channels // 4))
    y, x = is_valid.cumsum(1), is_valid.cumsum(2)
    positions = torch.stack([y / (y[:, -1:] + 1e-6), x / (x[:, :, -1:] + 1e-6)], dim=-1)
    angles = (positions * (2 * math.pi))[..., None] / wavelengths
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(3).permute(0, 3, 1, 2)


def compute_unpadded_position_embedding(maps: Tensor) -> Tensor:
    """Return the (1, C, h, w) position embedding of (B, C, h, w) feature maps without padding."""
    return compute_sine_position_embedding(maps.new_zeros(1, *maps.shape[-2:], dtype=torch.bool), maps.shape[1])
