"""The adapter for mmdet's necks."""

import inspect
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from grounding_zoo.errors import ZooError
from grounding_zoo.models.adapters.mmdet import build_mmdet, get_mmdet_class, probe_levels
from grounding_zoo.models.features import Pyramid, Wiring
from grounding_zoo.models.layers.levels import ToWidth
from grounding_zoo.models.stages import Stage
from grounding_zoo.registry import NECKS

PROBE_SIZE = 256


@NECKS.register_module("mmdet.*")
class MMDetNeck(Stage):
    """An mmdet neck, such as mmdet.BFP, mmdet.HRFPN or mmdet.PAFPN.

    Its channel and level counts are inferred from its input. Other arguments are passed to the mmdet class.
    """

    def __init__(self, inputs: Wiring, name: str, **arguments: Any) -> None:
        super().__init__(inputs)
        neck_class = get_mmdet_class("neck", name)
        parameters = inspect.signature(neck_class).parameters
        # Some necks take a channel count for each level; others need the same count at every level.
        needs_equal_channels = "in_channels" in parameters and parameters["in_channels"].annotation is int
        self.to_width = ToWidth(inputs) if needs_equal_channels else nn.Identity()
        levels = list((inputs.at_width() if needs_equal_channels else inputs).levels.values())
        injected = {
            "in_channels": inputs.width if needs_equal_channels else [level.channels for level in levels],
            "out_channels": inputs.width,
            "num_outs": len(levels),
            "num_levels": len(levels),
            "refine_level": len(levels) // 2,
        }
        injected = {key: value for key, value in injected.items() if key in parameters}
        self.body = build_mmdet(neck_class, injected | arguments)

        probe_size = PROBE_SIZE // 32 * levels[-1].stride
        probe_inputs = [
            torch.zeros(1, level.channels, probe_size // level.stride, probe_size // level.stride) for level in levels
        ]
        try:
            outputs = probe_levels(self.body, probe_inputs, probe_size)
        except ZooError:
            if all(coarse.stride == 2 * fine.stride for fine, coarse in pairwise(levels)):
                raise
            strides = [level.stride for level in levels]
            raise ZooError(
                f"mmdet.{name} needs strides that double from level to level, but its input strides are {strides}."
            ) from None
        first_level = int(next(iter(inputs.levels)).removeprefix("p")) + arguments.get("start_level", 0)
        self.outputs = replace(inputs, levels={f"p{first_level + index}": level for index, level in enumerate(outputs)})

    def prepare(self, pyramid: Pyramid) -> Pyramid:
        maps = self.body(list(self.to_width(pyramid).maps.values()))
        strides = {name: level.stride for name, level in self.outputs.levels.items()}
        return replace(pyramid, maps=dict(zip(strides, maps, strict=True)), strides=strides)
