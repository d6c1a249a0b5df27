"""Converters from the layouts of published checkpoints to this package's state dict keys."""

from grounding_zoo.weights.converters import cyctr, detectron2, mdetr, nice, upsnet
from grounding_zoo.weights.converters.key_mapping import ConvertedCheckpoint
from grounding_zoo.weights.converters.registry import CONVERTERS, convert_layout

CONVERTERS.register_module("upsnet", module=upsnet.convert)
CONVERTERS.register_module("pfenet_resnet", module=cyctr.convert_resnet)
CONVERTERS.register_module("cyctr", module=cyctr.convert)
CONVERTERS.register_module("detr", module=mdetr.convert_detr)
CONVERTERS.register_module("mdetr", module=mdetr.convert)
CONVERTERS.register_module("detectron2", module=detectron2.convert)
CONVERTERS.register_module("nice", module=nice.convert)

__all__ = ["CONVERTERS", "ConvertedCheckpoint", "convert_layout"]
