"""Coordinate Guided Aggregation: text queries are dynamic 1x1 kernels, refined by masked attention."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn

from grounding_zoo.models.layers.attention import Attention
from grounding_zoo.models.layers.mlp import FeedForward

AttentionRegion = Literal["inside", "outside", "all"]


class KernelHead(nn.Sequential):
    def __init__(self, embed_dim: int) -> None:
        super().__init__(nn.Linear(embed_dim, embed_dim, bias=False), nn.LayerNorm(embed_dim), nn.ReLU())

    def compute_logits(self, queries: Tensor, pixels: Tensor) -> Tensor:
        """Return the (P, Q, h * w) fp32 mask logits of (P, Q, C) queries on (P, h * w, C) pixel features."""
        return (self(queries) @ pixels.transpose(1, 2)).float()


class CGALayer(nn.Module):
    """U = LN(Q + LN(Q + A));  Q' = LN(U + FFN(U)), where A attends to the pixels selected by the previous mask."""

    def __init__(self, embed_dim: int, num_heads: int, ffn_ratio: int, dropout: float, attend: AttentionRegion) -> None:
        super().__init__()
        self.attend = attend
        self.attention = Attention(embed_dim, num_heads, dropout)
        self.inner_norm = nn.LayerNorm(embed_dim)
        self.outer_norm = nn.LayerNorm(embed_dim)
        self.ffn = FeedForward(embed_dim, ffn_ratio * embed_dim)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, logits: Tensor) -> Tensor:
        projected_queries = self.attention.query(queries)
        attention_mask = None
        if self.attend != "all":
            attention_mask = logits >= 0 if self.attend == "inside" else logits < 0
            # A fully masked query attends uniformly to all pixels, as a zero query does.
            is_fully_masked = ~attention_mask.any(-1, keepdim=True)
            projected_queries = projected_queries.masked_fill(is_fully_masked, 0)
            attention_mask = attention_mask | is_fully_masked
        attended = self.attention(projected_queries, keys, values, attention_mask)
        return self.ffn(self.outer_norm(queries + self.inner_norm(queries + attended)))


class CoordinateGuidedAggregation(nn.Module):
    """A stack of ``CGALayer``. Queries do not attend to each other, so padding queries affect no result."""

    def __init__(
        self, embed_dim: int, num_layers: int, num_heads: int, ffn_ratio: int, dropout: float, attend: AttentionRegion
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            CGALayer(embed_dim, num_heads, ffn_ratio, dropout, attend) for _ in range(num_layers)
        )
        self.kernels = nn.ModuleList(KernelHead(embed_dim) for _ in range(num_layers + 1))

    def prepare(self, pixels: Tensor) -> dict[str, Tensor]:
        """Compute each layer's keys and values, which do not depend on the prompt."""
        prepared = {"pixels": pixels}
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, CGALayer)
            prepared[f"keys{index}"] = layer.attention.key(pixels)
            prepared[f"values{index}"] = layer.attention.value(pixels)
        return prepared

    def forward(self, queries: Tensor, prepared: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Return the (P, Q, C) queries and (P, Q, h * w) mask logits before the first layer and after each layer."""
        stages: list[tuple[Tensor, Tensor]] = []
        for index, kernel in enumerate(self.kernels):
            assert isinstance(kernel, KernelHead)
            if index:
                keys, values = prepared[f"keys{index - 1}"], prepared[f"values{index - 1}"]
                queries = self.layers[index - 1](queries, keys, values, stages[-1][1])
            stages.append((queries, kernel.compute_logits(queries, prepared["pixels"])))
        return stages
