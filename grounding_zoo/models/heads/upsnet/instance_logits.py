"""An instance's two terms in the panoptic logits. Boxes are inclusive xyxy, in pixels of the semantic map.

A_n is the semantic logit of its class in its box, and B_n its mask logits resized to the box. Both are 0 elsewhere.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

Window = tuple[slice, slice]


class InstanceLogits(NamedTuple):
    """One instance. ``window`` is where A_n applies."""

    label: int
    window: Window
    mask: Tensor
    """B_n over the same window."""


def paste_mask_logits(box: Sequence[float], label: int, logits: Tensor, size: Sequence[int]) -> InstanceLogits:
    """Resize mask logits to their box, and crop or pad them to the window of A_n.

    The window of A_n ends at the corner rounded half to even. B_n ends at the truncated corner, so it may be one
    pixel smaller.

    Args:
        box: The inclusive xyxy box.
        label: The index among the thing classes.
        logits: (m, m) mask logits.
        size: The (H, W) of the semantic map.
    """
    left, top, right, bottom = map(int, box)
    mask_size = (max(bottom - top + 1, 1), max(right - left + 1, 1))
    mask = F.interpolate(logits[None, None], mask_size, mode="bilinear")[0, 0]
    rows, columns = (
        slice(first := min(max(start, 0), length - 1), min(max(round(end), first) + 1, length))
        for start, end, length in ((top, box[3], size[0]), (left, box[2], size[1]))
    )
    padding = left - columns.start, columns.stop - left - mask_size[1], top - rows.start, rows.stop - top - mask_size[0]
    return InstanceLogits(label, (rows, columns), F.pad(mask, padding))


def expand_window(values: Tensor, window: Window, size: Sequence[int]) -> Tensor:
    """Zero-pad a window's values to the (H, W) ``size``."""
    rows, columns = window
    return F.pad(values, (columns.start, size[1] - columns.stop, rows.start, size[0] - rows.stop))
