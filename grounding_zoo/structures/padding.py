"""Concatenation of tensors whose spatial sizes differ."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_and_concat(tensors: Sequence[Tensor], pad_value: int = 0) -> Tensor:
    """Pad (N, H, W, ...) tensors at the right and bottom to the largest H and W, and concatenate them along N."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
    height, width = (max(tensor.shape[axis] for tensor in tensors) for axis in (1, 2))
    trailing_padding = (0, 0) * (tensors[0].dim() - 3)
    return torch.cat(
        [
            F.pad(tensor, (*trailing_padding, 0, width - tensor.shape[2], 0, height - tensor.shape[1]), value=pad_value)
            for tensor in tensors
        ]
    )
