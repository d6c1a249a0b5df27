"""DETR's post-norm layers. Every layer adds the position embeddings to its queries and keys, never to its values."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grounding_zoo.models.features import Prompt, Pyramid
from grounding_zoo.models.layers.attention import Attention, to_tokens
from grounding_zoo.models.layers.mlp import FeedForward
from grounding_zoo.models.layers.position_embedding import compute_sine_position_embedding


class AttentionBlock(nn.Module):
    """LN(x + Attention(x + position, memory + memory_position, memory))."""

    def __init__(self, embed_dim: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(embed_dim, num_heads, dropout)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(embed_dim)

    def forward(
        self, x: Tensor, position: Tensor, memory: Tensor, memory_position: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        """Attend from ``x`` to ``memory``.

        Args:
            x: (B, Q, C) tokens.
            position: Their position embedding, which broadcasts to ``x``.
            memory: (B, K, C) tokens.
            memory_position: Their position embedding, which broadcasts to ``memory``.
            attention_mask: As in ``Attention.forward``.

        Returns:
            (B, Q, C) updated tokens.
        """
        attention = self.attention
        projected = attention.query(x + position), attention.key(memory + memory_position), attention.value(memory)
        return self.norm(x + self.dropout(attention(*projected, attention_mask)))


def build_xavier_ffn(embed_dim: int, ffn_ratio: int, dropout: float, bias: bool = True) -> FeedForward:
    ffn = FeedForward(embed_dim, ffn_ratio * embed_dim, dropout, hidden_dropout=dropout, bias=bias)
    for layer in (ffn.expand, ffn.contract):
        nn.init.xavier_uniform_(layer.weight)
    return ffn


class EncoderLayer(nn.Module):
    """Self-attention followed by a feed-forward network."""

    def __init__(self, embed_dim: int, num_heads: int, ffn_ratio: int, dropout: float) -> None:
        super().__init__()
        self.self_attention = AttentionBlock(embed_dim, num_heads, dropout)
        self.ffn = build_xavier_ffn(embed_dim, ffn_ratio, dropout)

    def forward(self, x: Tensor, position: Tensor, attention_mask: Tensor | None) -> Tensor:
        return self.ffn(self.self_attention(x, position, x, position, attention_mask))


class DecoderLayer(nn.Module):
    """Optional self-attention, cross-attention to the memory, and a feed-forward network."""

    def __init__(self, embed_dim: int, num_heads: int, ffn_ratio: int, dropout: float, self_attention: bool) -> None:
        super().__init__()
        self.self_attention = AttentionBlock(embed_dim, num_heads, dropout) if self_attention else None
        self.cross_attention = AttentionBlock(embed_dim, num_heads, dropout)
        self.ffn = build_xavier_ffn(embed_dim, ffn_ratio, dropout)

    def forward(
        self, x: Tensor, position: Tensor, memory: Tensor, memory_position: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        if self.self_attention is not None:
            x = self.self_attention(x, position, x, position, None)
        return self.ffn(self.cross_attention(x, position, memory, memory_position, attention_mask))


class JointSequence(NamedTuple):
    """The image and text tokens of P prompts, concatenated.

    Attributes:
        tokens: (P, h * w + T, C) image tokens in row-major order, followed by the text tokens.
        position_embedding: (P, h * w + T, C) position embedding, which is zero for the text tokens.
        attention_mask: (P, 1, h * w + T) attention mask, false at image and text padding.
    """

    tokens: Tensor
    position_embedding: Tensor
    attention_mask: Tensor

    @classmethod
    def from_pyramid(cls, pyramid: Pyramid, level: str, prompt: Prompt) -> JointSequence:
        image_tokens = to_tokens(pyramid.maps[level])
        padding = pyramid.padding(level)
        position = to_tokens(compute_sine_position_embedding(padding, image_tokens.shape[2]))
        position = F.pad(position, (0, 0, 0, prompt.tokens.shape[1]))
        attention_mask = torch.cat([~padding.flatten(1), prompt.mask], dim=1)
        return cls(torch.cat([image_tokens, prompt.tokens], dim=1), position, attention_mask[:, None])
