"""Barycenter Driven Localization: a box is read from a dense offset map at the center of its mask.

Boxes are xywh, normalized by the canvas or the image (``box_frame``).
"""

from typing import Literal

import torch
from torch import Tensor, nn

from grounding_zoo.models.layers.levels import build_group_norm
from grounding_zoo.models.precision import Fp32Conv2d
from grounding_zoo.structures.boxes import compute_mask_extent
from grounding_zoo.utils.device import to_tensor_like

CenterMode = Literal["soft", "binary", "peak", "extent"]


def compute_barycenter(logits: Tensor, mode: CenterMode) -> Tensor:
    """Return the (N, 2) zero-based xy centers of (N, h, w) mask logits. Only ``soft`` is differentiable."""
    _, height, width = logits.shape
    if mode == "peak":
        peak = logits.flatten(1).argmax(1)
        return torch.stack([peak % width, peak // width], dim=1).float()
    if mode == "extent":
        return compute_mask_extent(logits >= 0).unflatten(1, (2, 2)).mean(1)
    weights = logits.sigmoid() if mode == "soft" else (logits >= 0).float()
    columns = (weights.sum(1) * torch.arange(width, device=logits.device)).sum(1)
    rows = (weights.sum(2) * torch.arange(height, device=logits.device)).sum(1)
    return torch.stack([columns, rows], dim=1) / (weights.sum((1, 2))[:, None] + 1e-5)


class BarycenterDrivenLocalization(nn.Module):
    def __init__(self, embed_dim: int, center: CenterMode) -> None:
        super().__init__()
        self.center = center
        layers: list[nn.Module] = []
        for _ in range(4):
            layers += [
                nn.Conv2d(embed_dim, embed_dim, 3, padding=1, bias=False),
                build_group_norm(embed_dim),
                nn.ReLU(inplace=True),
            ]
        self.tower = nn.Sequential(*layers)
        self.conv = Fp32Conv2d(embed_dim, 4, 3, padding=1)
        self.scale = nn.Parameter(torch.ones(1))

    def predict_offsets(self, pixel_features: Tensor) -> Tensor:
        """Return the (B, 4, h, w) left, top, right and bottom distances, which do not depend on the prompt."""
        return (self.scale * self.conv(self.tower(pixel_features))).sigmoid()

    def forward(self, logits: Tensor, offsets: Tensor, rows: Tensor) -> Tensor:
        """Decode one box for each mask.

        Args:
            logits: (N, h, w) mask logits.
            offsets: (B, 4, h, w), from ``predict_offsets``.
            rows: (N,) the index of each mask into ``offsets``.

        Returns:
            The (N, 4) normalized xywh boxes.
        """
        center = compute_barycenter(logits, self.center)
        location = center.detach().nan_to_num().long()  # a NaN must reach the loss, which reports it
        left_top, right_bottom = offsets[rows, :, location[:, 1], location[:, 0]].chunk(2, dim=1)
        boxes = torch.cat(
            [center / to_tensor_like(logits.shape[:0:-1], center) - left_top, left_top + right_bottom], dim=1
        )
        return torch.where(boxes < 0, 1e-5, boxes.clamp(max=1))
