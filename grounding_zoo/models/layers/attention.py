"""Multi-head attention with separately callable projections, so that queries or keys can be precomputed."""

from typing import Annotated

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from grounding_zoo.errors import ZooError
from grounding_zoo.models.layers.mlp import build_xavier_linear

Probability = Annotated[float, Field(ge=0, lt=1)]


def check_num_heads(embed_dim: int, num_heads: int) -> None:
    if embed_dim % num_heads:
        raise ZooError(f"{num_heads} attention heads do not divide model.width={embed_dim}. Change either value.")


class Attention(nn.Module):
    """Multi-head attention. Apply ``query``, ``key`` and ``value`` to the tokens, then call it on the results.

    Args:
        channels: The embedding dimension C.
        num_heads: The number of heads, which must divide ``channels``.
        dropout: The dropout probability of the attention weights.
        project_output: Apply a linear layer to the concatenated heads.
        bias: Give the linear layers a bias.
    """

    def __init__(
        self, channels: int, num_heads: int, dropout: float = 0.0, project_output: bool = True, bias: bool = True
    ) -> None:
        super().__init__()
        check_num_heads(channels, num_heads)
        self.heads = num_heads
        self.dropout = dropout
        self.query, self.key, self.value = (build_xavier_linear(channels, channels, bias) for _ in range(3))
        self.output = build_xavier_linear(channels, channels, bias) if project_output else nn.Identity()

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Attend from projected queries to projected keys.

        Args:
            queries: (B, Q, C).
            keys: (B, K, C).
            values: (B, K, C).
            attention_mask: (B, Q or 1, K) or (B, num_heads, Q or 1, K). A boolean mask is true where attention is
                allowed, and a floating-point mask is added to the scores.

        Returns:
            A (B, Q, C) tensor.
        """
        q, k, v = map(self.split_heads, (queries, keys, values))
        mask = attention_mask[:, None] if attention_mask is not None and attention_mask.dim() == 3 else attention_mask
        return self.output(self.compute_attention(q, k, v, mask).transpose(1, 2).flatten(2))

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Apply scaled dot-product attention to tensors in the layout of ``split_heads``."""
        return F.scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0)

    def split_heads(self, tokens: Tensor) -> Tensor:
        """Reshape (B, T, C) to (B, num_heads, T, C / num_heads)."""
        return tokens.unflatten(-1, (self.heads, -1)).transpose(1, 2)


def to_tokens(maps: Tensor) -> Tensor:
    """Flatten (B, C, h, w) to (B, h * w, C). For channels-last input, the result is contiguous."""
    return maps.flatten(2).transpose(1, 2)


def to_maps(tokens: Tensor, reference: Tensor) -> Tensor:
    """Invert ``to_tokens``, with the spatial size of ``reference``."""
    return tokens.unflatten(1, reference.shape[-2:]).permute(0, 3, 1, 2)
