from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from grounding_zoo.errors import ZooError, make_unknown_name_error, summarize_exception
from grounding_zoo.models.backbones.timm_weights import load_timm_weights
from grounding_zoo.models.features import Level
from grounding_zoo.models.stages import Backbone
from grounding_zoo.registry import BACKBONES
from grounding_zoo.structures.sample import Size


@BACKBONES.register_module()
class TimmBackbone(Backbone):
    """Any timm model that supports ``features_only``, by name.

    Args:
        model_name: an architecture, with or without the tag of its weights: ``resnet50.tv_in1k``.
        pretrained: True for the weights on the Hugging Face hub, or a file or directory that contains them.
        freeze_norm: freeze the batch norm layers. By default they are frozen if the backbone is pretrained.
        options: passed to ``timm.create_model``, such as ``output_stride`` or ``out_indices``.
    """

    def __init__(
        self,
        canvas_size: Size,
        model_name: str,
        pretrained: bool | str = True,
        freeze_norm: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        import timm

        self.model_name = model_name.removeprefix("timm/")
        if not timm.is_model(self.model_name):
            raise make_unknown_name_error("timm model", model_name, timm.list_models())
        try:
            pretrained_config = timm.models.get_pretrained_cfg(self.model_name)
        except RuntimeError:
            tagged_names = timm.list_pretrained(self.model_name.partition(".")[0] + ".*")
            raise make_unknown_name_error("timm weights", model_name, tagged_names) from None
        if rejected_options := options.keys() & {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"}:
            raise ZooError(f"TimmBackbone takes a weights file as 'pretrained', not as '{min(rejected_options)}'.")
        self.pretrained = pretrained
        self.freeze_norm = bool(pretrained) if freeze_norm is None else freeze_norm
        # Transformers size their windows and position embeddings when they are built.
        self.options = (
            {"img_size": canvas_size, **options}
            if pretrained_config and pretrained_config.fixed_input_size
            else options
        )
        if "img_size" in self.options:
            self.probe_size = None
        try:
            self.body = self._create_extractor(pretrained=False)
            feature_info: Any = self.body.feature_info
            self.levels = [
                Level(*level) for level in zip(feature_info.channels(), feature_info.reduction(), strict=True)
            ]
        except (TypeError, RuntimeError, AssertionError, IndexError) as error:
            raise ZooError(f"timm cannot build {model_name} as a backbone: {summarize_exception(error)}") from None
        if len(self.levels) > 4 and isinstance(self.body, timm.models.FeatureListNet):
            # No head uses the stem's feature map, which is the largest, so it is not returned.
            del self.body.return_layers[next(iter(self.body.return_layers))]
            self.levels = self.levels[1:]
        self.channels_last = getattr(self.body, "output_fmt", None) == "NHWC"
        if pretrained_config:
            self.mean = [255 * value for value in pretrained_config.mean]
            self.std = [255 * value for value in pretrained_config.std]

    def _create_extractor(self, **weight_options: Any) -> nn.Module:
        import timm

        return timm.create_model(self.model_name, features_only=True, **self.options, **weight_options)

    def load_pretrained(self) -> bool:
        if not self.pretrained:
            return False
        path = Path(self.pretrained) if isinstance(self.pretrained, str) else None
        load_timm_weights(self.body, self._create_extractor, self.model_name, path)
        return True

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        features = self.body(images)
        return [feature.permute(0, 3, 1, 2) for feature in features] if self.channels_last else features
