"""The base classes of LG-FPN's three fusions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from torch import Tensor, nn

from grounding_zoo.models.features import Prompt, Pyramid, Wiring
from grounding_zoo.models.layers.position_embedding import check_embedding_dim, compute_sine_position_embedding
from grounding_zoo.models.stages import Stage

PositionEmbedding = Literal["sine", "none"] | None


class LevelBlock(nn.Module):
    """Fuse the prompt into one pyramid level."""

    def prepare(self, visual: Tensor) -> Tensor | None:
        """Precompute what depends only on the (B, C, h, w) features V_i."""
        return None

    def forward(self, visual: Tensor, prompt: Prompt, prepared: Tensor | None) -> Tensor:
        """Return (P, C, h, w) fused features, given ``visual`` of that shape and the result of ``prepare``."""
        raise NotImplementedError


class LevelwiseFusion(Stage):
    """Project the levels to V_i and the tokens to E, then apply a separate ``LevelBlock`` to each level."""

    def __init__(self, inputs: Wiring, build_block: Callable[[], LevelBlock], pos_embed: PositionEmbedding) -> None:
        super().__init__(inputs)
        self.adds_position_embedding = pos_embed == "sine"
        if self.adds_position_embedding:
            check_embedding_dim(inputs.width)
        self.text = nn.Linear(inputs.require_prompt(self), inputs.width)
        self.visual = nn.ModuleDict(
            {name: nn.Conv2d(level.channels, inputs.width, 1) for name, level in inputs.levels.items()}
        )
        self.blocks = nn.ModuleDict({name: build_block() for name in inputs.levels})
        self.outputs = replace(inputs.at_width(), prompt_channels=inputs.width)

    def prepare(self, pyramid: Pyramid) -> Pyramid:
        maps = []
        extras = {}
        for name, block in self.blocks.items():
            assert isinstance(block, LevelBlock)
            visual = self.visual[name](pyramid.maps[name])
            if self.adds_position_embedding:
                position_embedding = compute_sine_position_embedding(pyramid.padding(name), visual.shape[1])
                visual = visual + position_embedding.to(visual.dtype)
            maps.append(visual)
            if (prepared := block.prepare(visual)) is not None:
                extras[f"fusion.{name}"] = prepared
        return pyramid.with_maps(maps).with_extras(extras)

    def forward(self, pyramid: Pyramid, prompt: Prompt) -> tuple[Pyramid, Prompt]:
        prompt = prompt.with_tokens(self.text(prompt.tokens))
        fused = (
            block(pyramid.maps[name], prompt, pyramid.extras.get(f"fusion.{name}"))
            for name, block in self.blocks.items()
        )
        return pyramid.with_maps(fused), prompt
