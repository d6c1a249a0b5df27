"""Sharpens the coarse mask of a class: derives SAM's prompts from it, and selects among the resulting masks."""

import torch
from torch import Tensor

# The constants were chosen for MatcherHead on folds 1 to 3 of COCO-20i, where box prompts added nothing.
MAX_POINTS = 5
# The minimum distance between two points, as a fraction of the square root of the foreground's area.
POINT_SPACING = 0.35
TEMPERATURE = 2.0


def find_peak_points(logits: Tensor) -> Tensor:
    """Return (K, 2) x, y of well-separated maxima among the positive (h, w) ``logits``."""
    remaining = logits.clamp(min=0)
    radius = POINT_SPACING * float(remaining.count_nonzero()) ** 0.5
    rows, columns = torch.arange(logits.shape[0])[:, None], torch.arange(logits.shape[1])
    points: list[tuple[float, float]] = []
    while len(points) < MAX_POINTS and remaining.any():
        y, x = divmod(int(remaining.argmax()), logits.shape[1])
        points.append((x + 0.5, y + 0.5))
        remaining = remaining * ((rows - y) ** 2 + (columns - x) ** 2 > radius**2)
    return torch.tensor(points, dtype=torch.float32).view(-1, 2)


def merge_candidates(logits: Tensor, candidates: Tensor) -> Tensor:
    """Greedily select the candidates that are mostly foreground according to the coarse mask.

    Args:
        logits: (h, w) logits of the coarse mask.
        candidates: (K, h, w) mask logits.

    Returns:
        The (h, w) logits of the union, or ``logits`` if no candidate qualifies.
    """
    gains = ((logits / TEMPERATURE).sigmoid() - 0.5).flatten()
    masks = (candidates > 0).flatten(1).float()
    selected = []
    while (candidate_gains := masks @ gains).max() > 0:
        selected.append(best := int(candidate_gains.argmax()))
        gains = gains * (1 - masks[best])
    return candidates[selected].amax(0) if selected else logits
