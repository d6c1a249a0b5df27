"""The semantic head: a logit for every class, stuff first, at the finest level's stride."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt
from torch import Tensor, nn

from grounding_zoo.errors import ZooError
from grounding_zoo.models.layers.deformable import DeformableConv2d
from grounding_zoo.models.layers.kronecker import KroneckerConv2d
from grounding_zoo.models.layers.levels import build_group_norm, sum_resampled

Factors = Annotated[list[PositiveInt], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)]


class KroneckerBranch(BaseModel):
    """Options that the variant's paper leaves unspecified. ``r1`` and ``r2`` are shared or per level, finest first."""

    model_config = ConfigDict(extra="forbid")

    r1: Factors = [4]
    r2: Factors = [3]
    centered: bool = True
    average: bool = True
    combine: Literal["sum", "concat"] = "sum"


def _build_conv_block(conv: nn.Conv2d, norm: bool) -> nn.Sequential:
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return nn.Sequential(conv, build_group_norm(conv.out_channels) if norm else nn.Identity(), nn.ReLU(inplace=True))


class SemanticHead(nn.Module):
    """A stack of deformable convs shared by all levels, with an optional parallel Kronecker conv for each level."""

    def __init__(
        self,
        embed_dim: int,
        num_levels: int,
        num_classes: int,
        num_layers: int,
        norm: bool,
        branch: KroneckerBranch | None,
    ) -> None:
        super().__init__()
        out_channels = embed_dim // 2
        channels = [embed_dim] * (num_layers - 1) + [out_channels] * 2 if num_layers > 1 else [embed_dim, out_channels]
        self.stack = nn.Sequential(
            *(_build_conv_block(DeformableConv2d(*pair, 3, padding=1), norm) for pair in pairwise(channels))
        )
        self.kronecker = nn.ModuleList()
        if branch:
            if not {len(branch.r1), len(branch.r2)} <= {1, num_levels}:
                raise ZooError(
                    f"model.head.kronecker_branch.r1 and r2 must each have 1 or {num_levels} values "
                    f"(one for each level), but r1={branch.r1} and r2={branch.r2}."
                )
            for level in range(num_levels):
                r1, r2 = (factors[level % len(factors)] for factors in (branch.r1, branch.r2))
                conv = KroneckerConv2d(
                    embed_dim, out_channels, r1=r1, r2=r2, centered=branch.centered, average=branch.average
                )
                self.kronecker.append(_build_conv_block(conv, norm))
        self.concatenates = branch is not None and branch.combine == "concat"
        level_channels = 2 * out_channels if self.concatenates else out_channels
        self.score = nn.Conv2d(num_levels * level_channels, num_classes, 1)

    def extract_level_features(self, level: int, maps: Tensor) -> Tensor:
        deformable_output = self.stack(maps)
        if not self.kronecker:
            return deformable_output
        kronecker_output = self.kronecker[level](maps)
        if self.concatenates:
            return torch.cat([deformable_output, kronecker_output], dim=1)
        return deformable_output + kronecker_output

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Return (B, num_classes, h, w) fp32 logits, at the size of the finest level.

        The paper upsamples all levels, concatenates them and classifies. Both steps are linear, so each level is
        classified at its native size by its slice of the 1x1 conv, and only the logits are upsampled.
        """
        kernels = self.score.weight.chunk(len(maps), dim=1)
        logits = [
            F.conv2d(
                self.extract_level_features(level, level_features), kernels[level], None if level else self.score.bias
            ).float()
            for level, level_features in enumerate(maps)
        ]
        return sum_resampled(logits, maps[0].shape[-2:])
