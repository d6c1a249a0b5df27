"""The attention of SAM's image encoder, in chunks. Import this module only when SAM is built: it needs transformers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.sam.modeling_sam import SamVisionAttention

from grounding_zoo.models.optimization.replacement import create_replacement
from grounding_zoo.utils.device import scale_chunk_size

BIAS_CHUNK_ELEMENTS = 2**22


class ChunkedAttention(SamVisionAttention):
    """Gives the same result as its base class, whose position bias for all heads and queries takes 800 MB."""

    def forward(self, hidden_states: Tensor, output_attentions: bool = False) -> tuple[Tensor, None]:
        """Map (B, h, w, C) features, where B counts the windows, to the same shape."""
        _, height, width, _ = hidden_states.shape
        token_count = height * width
        projected = self.qkv(hidden_states).view(-1, token_count, 3, self.num_attention_heads, self.rel_pos_h.shape[1])
        queries, keys, values = projected.permute(2, 0, 3, 1, 4).flatten(1, 2)[:, None]
        grid = queries[0].unflatten(1, (height, width))
        row_bias = torch.einsum("bhwc,hkc->bhwk", grid, self.get_rel_pos(height, height, self.rel_pos_h))
        column_bias = torch.einsum("bhwc,wkc->bhwk", grid, self.get_rel_pos(width, width, self.rel_pos_w))
        row_bias, column_bias = (bias.flatten(1, 2).contiguous()[None] for bias in (row_bias, column_bias))

        query_chunk_size = max(1, scale_chunk_size(BIAS_CHUNK_ELEMENTS, queries.device) // token_count)
        head_chunk_size = max(1, query_chunk_size // token_count)
        outputs = torch.empty_like(queries)
        for head_start in range(0, queries.shape[1], head_chunk_size):
            heads = slice(head_start, head_start + head_chunk_size)
            for query_start in range(0, token_count, query_chunk_size):
                chunk = slice(None), heads, slice(query_start, query_start + query_chunk_size)
                bias = (row_bias[chunk][..., None] + column_bias[chunk][..., None, :]).flatten(3)
                outputs[chunk] = F.scaled_dot_product_attention(queries[chunk], keys[:, heads], values[:, heads], bias)
        merged = outputs[0].unflatten(0, (-1, self.num_attention_heads)).transpose(1, 2)
        return self.proj(merged.reshape(hidden_states.shape)), None


def convert_attention(module: nn.Module) -> nn.Module | None:
    """Return the replacement of an attention layer with relative positions, or None for any other module."""
    if isinstance(module, SamVisionAttention) and module.use_rel_pos:
        return create_replacement(module, ChunkedAttention)
    return None
