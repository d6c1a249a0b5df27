from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grounding_zoo.errors import ZooError, summarize_exception
from grounding_zoo.models.adapters import dual_encoders, huggingface
from grounding_zoo.models.features import Level
from grounding_zoo.models.stages import Backbone
from grounding_zoo.registry import BACKBONES
from grounding_zoo.structures.sample import Size

PROBE_IMAGE_SIZE = 224


@BACKBONES.register_module()
class HFBackbone(Backbone):
    """A Hugging Face vision model such as DINOv2, or the image tower of SigLIP or CLIP, by hub name or directory.

    SigLIP and CLIP get the mean and std of their image processor, and other models ImageNet's.

    Args:
        out_indices: the stages or blocks to return feature maps of, from 1. By default four, evenly spaced.
        freeze_norm: freeze the batch norm layers. By default they are frozen if the backbone is pretrained.
        architecture, processor: Set from a checkpoint, so that loading does not read ``model_name``.
    """

    asset_names = ("architecture", "processor")

    def __init__(
        self,
        canvas_size: Size,
        model_name: str,
        out_indices: Sequence[int] | None = None,
        pretrained: bool = True,
        freeze_norm: bool | None = None,
        architecture: dict[str, Any] | None = None,
        processor: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.model_name = model_name
        self.pretrained = pretrained
        self.freeze_norm = pretrained if freeze_norm is None else freeze_norm
        architecture = architecture or huggingface.load_architecture(model_name, "backbone", "backbone")
        self._assets = {"architecture": architecture}
        try:
            if dual_encoders.is_dual_encoder(architecture):
                self.body = self._build_tower(architecture, processor, out_indices)
            else:
                self.body = self._build_backbone(architecture, out_indices)
            with torch.no_grad():
                features = self.eval()(torch.zeros(1, 3, PROBE_IMAGE_SIZE, PROBE_IMAGE_SIZE))
            self.levels = [Level(feature.shape[1], round(PROBE_IMAGE_SIZE / feature.shape[3])) for feature in features]
        except (IndexError, RuntimeError, ValueError) as error:
            raise ZooError(
                f"transformers cannot build {model_name} as a backbone: {summarize_exception(error)}"
            ) from None
        self.probe_size = PROBE_IMAGE_SIZE, PROBE_IMAGE_SIZE

    def _build_backbone(self, architecture: dict[str, Any], out_indices: Sequence[int] | None) -> nn.Module:
        from transformers import MODEL_FOR_BACKBONE_MAPPING

        config = huggingface.config_from_dict(architecture, "backbone")
        # transformers' timm adapter would download the model that its config names.
        if type(config) not in MODEL_FOR_BACKBONE_MAPPING or config.model_type == "timm_backbone":
            raise ZooError(
                f"transformers has no backbone for {self.model_name}, a model of type '{config.model_type}'."
            )
        if isinstance(patch_size := getattr(config, "patch_size", 1), int):
            self.size_divisor = patch_size
        config.out_indices = list(out_indices or _space_indices(len(config.stage_names) - 1))
        return MODEL_FOR_BACKBONE_MAPPING[type(config)](config)

    def _build_tower(
        self, architecture: dict[str, Any], processor: dict[str, Any] | None, out_indices: Sequence[int] | None
    ) -> nn.Module:
        tower = dual_encoders.ImageTower(architecture, with_pooling=False)
        if processor is None:
            processor = huggingface.load_processor_settings(self.model_name, "backbone", "backbone")
        self._assets["processor"] = processor
        image_processor = huggingface.build_image_processor(tower.config, processor)
        self.mean = [255 * value for value in image_processor.image_mean]
        self.std = [255 * value for value in image_processor.image_std]
        config = tower.config.vision_config
        self.size_divisor = config.patch_size
        self.out_indices = list(out_indices or _space_indices(config.num_hidden_layers))
        return tower

    def assets(self) -> dict[str, Any]:
        return self._assets

    def load_pretrained(self) -> bool:
        if self.pretrained and isinstance(self.body, dual_encoders.ImageTower):
            self.body.load_weights(self.model_name, "backbone")
        elif self.pretrained:
            # The norms of the output feature maps are not in a classification checkpoint.
            optional = ("hidden_states_norms.",)
            huggingface.load_weights(
                self.body, type(self.body), self.model_name, "backbone", "backbone", optional=optional
            )
        return self.pretrained

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        if isinstance(self.body, dual_encoders.ImageTower):
            hidden_states = self.body(images)
            return [hidden_states[index] for index in self.out_indices]
        return self.body(images).feature_maps


def _space_indices(stage_count: int) -> list[int]:
    """Return the 1-based indices of up to four evenly spaced stages, ending with the last."""
    return sorted({-(-stage_count * quarter // 4) for quarter in (1, 2, 3, 4)})
