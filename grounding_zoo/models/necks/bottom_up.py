"""The bottom-up path of the UPSNet variant: PL_l = L_l + down(PL_{l-1})."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from grounding_zoo.models.features import Wiring
from grounding_zoo.models.layers.levels import build_group_norm, resample

Down = Literal["conv", "pool"]
Laterals = Literal["own", "shared"]
Combine = Literal["sum", "concat"]


class BottomUpPath(nn.Module):
    """Accumulate lateral features from fine to coarse. ``BottomUpFPN`` describes the arguments."""

    def __init__(
        self, inputs: Wiring, norm: bool, down: Down = "conv", laterals: Laterals = "own", combine: Combine = "sum"
    ) -> None:
        super().__init__()
        width = inputs.width
        levels = list(inputs.levels.values())

        def build_conv(channels: int, kernel_size: int, stride: int = 1) -> nn.Module:
            layer = nn.Conv2d(channels, width, kernel_size, stride, kernel_size // 2, bias=not norm)
            return nn.Sequential(layer, build_group_norm(width)) if norm else layer

        self.laterals = nn.ModuleList([build_conv(level.channels, 1) for level in levels] if laterals == "own" else [])
        self.downs = nn.ModuleList(
            build_conv(width, 3, coarse.stride // fine.stride) if down == "conv" else nn.Identity()
            for fine, coarse in pairwise(levels)
        )
        self.merges = nn.ModuleList([build_conv(2 * width, 1) for _ in levels] if combine == "concat" else [])

    def forward(self, maps: Sequence[Tensor], shared_laterals: nn.ModuleList) -> list[Tensor]:
        """Return PL_l for each (B, C, h, w) feature map, finest first."""
        path: list[Tensor] = []
        for level, features in enumerate(maps):
            lateral = (self.laterals or shared_laterals)[level](features)
            path.append(lateral + resample(self.downs[level - 1](path[-1]), lateral.shape[-2:]) if path else lateral)
        return path

    def combine(self, level: int, top_down: Tensor, bottom_up: Tensor) -> Tensor:
        """Merge the (B, C, h, w) outputs of the two paths at the index ``level``."""
        return self.merges[level](torch.cat([top_down, bottom_up], dim=1)) if self.merges else top_down + bottom_up
