"""The DETR-style decoder, with its box and token prediction layers."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from grounding_zoo.models.layers.mlp import build_mlp
from grounding_zoo.models.layers.transformer import DecoderLayer, JointSequence
from grounding_zoo.models.precision import Fp32Linear

MAX_TEXT_TOKENS = 255
"""Logit j < 255 is the class of text token j. The last logit is the "no object" class."""


class DecoderOutput(NamedTuple):
    """The outputs for L layers, P prompts and Q queries."""

    states: Tensor
    """(L, P, Q, C)"""
    logits: Tensor
    """(L, P, Q, 256), in fp32."""
    boxes: Tensor
    """(L, P, Q, 4) cxcywh boxes, normalized by the unpadded image, in fp32."""


class Decoder(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        num_queries: int,
        num_layers: int,
        num_heads: int,
        ffn_ratio: int,
        dropout: float,
        self_attention: bool,
        queries_in_state: bool,
    ) -> None:
        super().__init__()
        self.queries_in_state = queries_in_state
        self.queries = nn.Embedding(num_queries, embed_dim)
        self.layers = nn.ModuleList(
            DecoderLayer(embed_dim, num_heads, ffn_ratio, dropout, self_attention) for _ in range(num_layers)
        )
        self.norm = nn.LayerNorm(embed_dim)
        self.token_logits = Fp32Linear(embed_dim, MAX_TEXT_TOKENS + 1)
        self.box = build_mlp(embed_dim, embed_dim, embed_dim, 4)

    def forward(self, memory: JointSequence, return_intermediate: bool) -> DecoderOutput:
        """Decode with the learned queries as position embeddings. Without ``return_intermediate``, L is 1."""
        query_pos = self.queries.weight.expand(len(memory.tokens), -1, -1)
        states = [query_pos if self.queries_in_state else torch.zeros_like(query_pos)]
        for layer in self.layers:
            states.append(layer(states[-1], query_pos, *memory))
        normalized = self.norm(torch.stack(states[1:] if return_intermediate else states[-1:]))
        return DecoderOutput(normalized, self.token_logits(normalized), self.box(normalized).sigmoid())
