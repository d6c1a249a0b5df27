"""The image and text towers of SigLIP and CLIP, which embed both in one space."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grounding_zoo.errors import ZooError
from grounding_zoo.models.adapters import huggingface
from grounding_zoo.models.regions import EmbeddingSpace

MODEL_TYPES = ("siglip", "clip")
DESCRIPTION = "dual encoder"
TEXT_CHUNK_SIZE = 64


def is_dual_encoder(architecture: Mapping[str, Any]) -> bool:
    return architecture.get("model_type") in MODEL_TYPES


class Tower(nn.Module):
    """One half of a dual encoder. Its submodules have the names that they have in the complete checkpoint."""

    def __init__(self, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        if not is_dual_encoder(architecture):
            model_type = architecture.get("model_type")
            raise ZooError(f"A dual encoder must have the type {' or '.join(MODEL_TYPES)}, not '{model_type}'.")
        self.config = huggingface.config_from_dict(architecture, DESCRIPTION)

    def load_weights(self, model_name: str, component_name: str) -> None:
        from transformers import MODEL_MAPPING

        huggingface.load_weights(self, MODEL_MAPPING[type(self.config)], model_name, DESCRIPTION, component_name)

    def describe_space(self, model_name: str) -> EmbeddingSpace:
        return EmbeddingSpace(model_name, self.config.model_type, self.config.text_config.vocab_size)

    @property
    def embedding_channels(self) -> int:
        """The dimension of the joint space."""
        return getattr(self.config, "projection_dim", None) or self.config.vision_config.hidden_size

    def _build_projection(self, in_channels: int) -> nn.Module:
        """Return CLIP's projection to the joint space. SigLIP's is a part of each transformer."""
        if self.config.model_type == "siglip":
            return nn.Identity()
        return nn.Linear(in_channels, self.embedding_channels, bias=False)


class ImageTower(Tower):
    """The vision transformer.

    Args:
        architecture: The dual encoder's config.
        with_pooling: Include the layers that only ``embed`` uses.
    """

    def __init__(self, architecture: Mapping[str, Any], with_pooling: bool) -> None:
        super().__init__(architecture)
        from transformers import AutoModel

        config = self.config.vision_config
        config.vision_use_head = with_pooling
        self.vision_model = AutoModel.from_config(config)
        self.visual_projection = self._build_projection(config.hidden_size) if with_pooling else nn.Identity()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (B, 3, H, W) normalized images to (B, C, h, w) hidden states: the embeddings, then each block's output.

        The last one is transformers' ``last_hidden_state``. CLIP's class token is omitted.
        """
        outputs = self.vision_model(images, interpolate_pos_encoding=True, output_hidden_states=True)
        height, width = (side // self.config.vision_config.patch_size for side in images.shape[2:])
        return [
            tokens[:, -height * width :].unflatten(1, (height, width)).permute(0, 3, 1, 2)
            for tokens in (*outputs.hidden_states[:-1], outputs.last_hidden_state)
        ]

    def embed(self, images: Tensor) -> Tensor:
        """Map (B, 3, H, W) normalized images to (B, C) unit vectors in the joint space."""
        pooled = self.vision_model(images, interpolate_pos_encoding=True).pooler_output
        return F.normalize(self.visual_projection(pooled).float(), dim=-1)


class TextTower(Tower):
    """The text transformer."""

    def __init__(self, architecture: Mapping[str, Any]) -> None:
        super().__init__(architecture)
        from transformers import CLIPTextModel, SiglipTextModel

        model_class = SiglipTextModel if self.config.model_type == "siglip" else CLIPTextModel
        self.text_model = model_class(self.config.text_config)
        self.text_projection = self._build_projection(self.config.text_config.hidden_size)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Map (P, T) right-padded token ids to (P, T, C) token features and (P, C') unit vectors in the joint space.

        No attention mask is needed. CLIP's attention is causal, and SigLIP was trained to attend to its padding.
        """
        config = self.config.text_config
        token_count = ids.shape[1]
        if self.config.model_type == "siglip":  # it pools the last position of a fixed length
            ids = F.pad(ids, (0, config.max_position_embeddings - token_count), value=config.pad_token_id)
        outputs = self.text_model(input_ids=ids)
        pooled = F.normalize(self.text_projection(outputs.pooler_output).float(), dim=-1)
        return outputs.last_hidden_state[:, :token_count], pooled

    def embed(self, ids: Tensor) -> Tensor:
        """Return only the (P, C') unit vectors of ``forward``, in chunks that bound the memory."""
        return torch.cat([self(chunk)[1] for chunk in ids.split(TEXT_CHUNK_SIZE)])
