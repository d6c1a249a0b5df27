"""Channel projection, resizing and averaging of pyramid levels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from grounding_zoo.models.features import Level, Pyramid, Wiring


def build_group_norm(channels: int) -> nn.GroupNorm:
    """Build a GroupNorm with up to 32 groups. Narrow layers get fewer, so that each group keeps eight channels."""
    return nn.GroupNorm(math.gcd(channels, 32, max(channels // 8, 1)), channels)


def resample(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (B, C, h, w) feature maps to ``size``: bilinear interpolation to upsample, max pooling to downsample."""
    height, width = maps.shape[-2:]
    if (height, width) == tuple(size):
        return maps
    if height <= size[0] and width <= size[1]:
        return F.interpolate(maps, tuple(size), mode="bilinear")
    if height % size[0] == 0 and width % size[1] == 0:
        return F.max_pool2d(maps, (height // size[0], width // size[1]))
    return F.adaptive_max_pool2d(maps, (size[0], size[1]))


def sum_resampled(maps: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """Resample each feature map to ``size`` (height, width) and sum the results."""
    first, *rest = (resample(features, size) for features in maps)
    return sum(rest, start=first)


def get_middle_level(inputs: Wiring) -> str:
    """Return the name of the middle level, which has stride 16 in the default three-level pyramid."""
    return list(inputs.levels)[len(inputs.levels) // 2]


class ToWidth(nn.ModuleList):
    """Project each level to ``model.width`` channels with a 1x1 convolution, unless it already has that many."""

    def __init__(self, inputs: Wiring) -> None:
        super().__init__(
            nn.Identity() if level.channels == inputs.width else nn.Conv2d(level.channels, inputs.width, 1)
            for level in inputs.levels.values()
        )

    def forward(self, pyramid: Pyramid) -> Pyramid:
        return pyramid.with_maps(conv(maps) for conv, maps in zip(self, pyramid.maps.values(), strict=True))


class Merge(nn.Module):
    """Reduce a pyramid to one level: the average of all levels at the resolution of the middle one.

    Attributes:
        name: The name of the output level.
        level: Its channel count and stride.
    """

    def __init__(self, inputs: Wiring) -> None:
        super().__init__()
        self.name = get_middle_level(inputs)
        self.level = Level(inputs.width, inputs.levels[self.name].stride)
        self.to_width = ToWidth(inputs)

    def forward(self, pyramid: Pyramid) -> Pyramid:
        maps = self.to_width(pyramid).maps
        average = sum_resampled(list(maps.values()), maps[self.name].shape[-2:]) / len(maps)
        return replace(pyramid, maps={self.name: average}, strides={self.name: self.level.stride})
