"""The pixel feature map F, to which the kernels of all phrases are applied."""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from grounding_zoo.models.features import Level
from grounding_zoo.models.layers.levels import build_group_norm
from grounding_zoo.models.layers.position_embedding import check_embedding_dim, compute_unpadded_position_embedding


def _build_conv_block(in_channels: int, embed_dim: int, kernel_size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, embed_dim, kernel_size, stride, kernel_size // 2),
        build_group_norm(embed_dim),
        nn.PReLU(),
    ]


def _build_branch(level: Level, embed_dim: int, stride: int) -> nn.Sequential:
    """Resample a level to ``stride``, with strided blocks or with a block before and after each 2x upsampling."""
    num_upsamples = round(math.log2(level.stride / stride))
    layers = _build_conv_block(level.channels, embed_dim, stride=2 if num_upsamples < 0 else 1)
    for _ in range(-num_upsamples - 1):
        layers += _build_conv_block(embed_dim, embed_dim, stride=2)
    for _ in range(num_upsamples):
        layers += [nn.Upsample(scale_factor=2), *_build_conv_block(embed_dim, embed_dim)]
    return nn.Sequential(*layers)


class SemanticFPN(nn.Module):
    """Resample all levels to one stride and sum them. The coarsest level gets a position embedding."""

    def __init__(self, levels: Mapping[str, Level], embed_dim: int, stride: int) -> None:
        super().__init__()
        self.coarsest_level = list(levels)[-1]
        check_embedding_dim(levels[self.coarsest_level].channels)
        self.branches = nn.ModuleDict({name: _build_branch(level, embed_dim, stride) for name, level in levels.items()})
        self.output = nn.Sequential(*_build_conv_block(embed_dim, embed_dim, kernel_size=1))

    def forward(self, maps: Mapping[str, Tensor], output_size: tuple[int, int]) -> Tensor:
        """Return the (B, embed_dim, *output_size) pixel features."""
        total = None
        for name, branch in self.branches.items():
            features = maps[name]
            if name == self.coarsest_level:  # computed over the full canvas: NICE uses no padding mask
                features = features + compute_unpadded_position_embedding(features).to(features.dtype)
            features = branch(features)
            if features.shape[-2:] != output_size:  # the canvas or the stride is not evenly divisible
                features = F.interpolate(features, output_size, mode="bilinear")
            total = features if total is None else total + features
        return self.output(total)
