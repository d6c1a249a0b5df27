from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grounding_zoo.errors import ZooError
from grounding_zoo.models.adapters.mmdet import build_mmdet, get_mmdet_class, probe_levels
from grounding_zoo.models.backbones.init_cfg import parse_init_cfg
from grounding_zoo.models.backbones.mmdet_weights import load_mmdet_weights
from grounding_zoo.models.stages import Backbone
from grounding_zoo.registry import BACKBONES
from grounding_zoo.structures.sample import Size

PROBE_IMAGE_SIZE = 128


@BACKBONES.register_module("mmdet.*")
class MMDetBackbone(Backbone):
    """Any backbone of mmdet, such as mmdet.ResNet, with its own arguments.

    Args:
        init_cfg: as in mmdet. An entry of type ``Pretrained`` specifies the initial weights.
        freeze_norm: freeze the batch norm layers. By default they are frozen if the backbone is pretrained.
    """

    def __init__(
        self,
        canvas_size: Size,
        name: str,
        init_cfg: Any = None,
        freeze_norm: bool | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        self.component = get_mmdet_class("backbone", name)
        if isinstance(arguments.get("pretrained"), str):  # mmdet's deprecated form
            if init_cfg:
                raise ZooError(f"mmdet.{name} takes either 'pretrained' or 'init_cfg', but both are set.")
            init_cfg = {"type": "Pretrained", "checkpoint": arguments.pop("pretrained")}
        self.init_config = parse_init_cfg(init_cfg)
        self.pretrained = self.init_config.is_pretrained
        self.freeze_norm = self.pretrained if freeze_norm is None else freeze_norm
        if "ResNet" in {base.__name__ for base in self.component.__mro__}:
            # mmdet's default would keep untrained statistics when the weights are random.
            arguments.setdefault("norm_eval", self.freeze_norm)
        self.arguments = arguments
        if self.init_config.initializers:
            arguments = {**arguments, "init_cfg": self.init_config.initializers}
        self.body = build_mmdet(self.component, arguments)
        self.levels = probe_levels(self.body, torch.zeros(1, 3, PROBE_IMAGE_SIZE, PROBE_IMAGE_SIZE), PROBE_IMAGE_SIZE)

    def load_pretrained(self) -> bool:
        load_mmdet_weights(self.body, self.arguments, self.init_config)
        return self.init_config.is_pretrained

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        return self.body(images)
