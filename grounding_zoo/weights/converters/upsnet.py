"""Converts UPSNet's published checkpoints: bare state dicts, in which class 0 is the background."""

from typing import Any

import torch

from grounding_zoo.io.state_dicts import find_state_dict
from grounding_zoo.weights.converters import detectron2
from grounding_zoo.weights.converters.key_mapping import ConvertedCheckpoint, Rule, rename_keys

_BOX_HEAD = "head.detector.box_head."
_MASK_HEAD = "head.detector.mask_head."
RULES: list[Rule] = [
    (r"resnet_backbone\.conv1", "backbone.body"),
    (
        r"resnet_backbone\.res(\d)\.layers\.(\d+)\.(conv2_offset)?",
        lambda match: f"backbone.body.layer{int(match[1]) - 1}.{match[2]}.{'conv2.conv_offset' if match[3] else ''}",
    ),
    (r"fpn\.fpn_p(\d)_1x1", lambda match: f"neck.0.body.inner_blocks.{int(match[1]) - 2}.0"),
    (r"fpn\.fpn_p(\d)", lambda match: f"neck.0.body.layer_blocks.{int(match[1]) - 2}.0"),
    (r"fpn\.fpn_gap", "neck.0.context"),
    (r"rpn\.conv_proposal\.0", "head.detector.rpn.rpn_conv"),
    (r"rpn\.cls_score", "head.detector.rpn.rpn_cls"),
    (r"rpn\.bbox_pred", "head.detector.rpn.rpn_reg"),
    (r"rcnn\.fc([67])\.0", lambda match: f"{_BOX_HEAD}shared_fcs.{int(match[1]) - 6}"),
    (r"rcnn\.cls_score", f"{_BOX_HEAD}fc_cls"),
    (r"rcnn\.bbox_pred", f"{_BOX_HEAD}fc_reg"),
    (r"mask_branch\.mask_conv(\d)\.0", lambda match: f"{_MASK_HEAD}convs.{int(match[1]) - 1}.conv"),
    (r"mask_branch\.mask_deconv1\.0", f"{_MASK_HEAD}upsample"),
    (r"mask_branch\.mask_score", f"{_MASK_HEAD}conv_logits"),
    (r"fcn_head\.fcn_subnet\.conv\.(\d)\.0\.conv_offset", r"head.semantic.stack.\1.0.conv_offset"),
    (r"fcn_head\.fcn_subnet\.conv\.(\d)\.0\.conv", r"head.semantic.stack.\1.0"),
    (r"fcn_head\.score", "head.semantic.score"),
]
NORMALIZATION = {"normalize.mean": torch.tensor([102.9801, 115.9465, 122.7717]), "normalize.std": torch.ones(3)}
REQUIRED_SETTINGS = detectron2.REQUIRED_SETTINGS | {"head.box_convention": "upsnet"}


def convert(content: dict[str, Any]) -> ConvertedCheckpoint | None:
    source_state = find_state_dict(content)
    if "resnet_backbone.conv1.conv1.weight" not in source_state:
        return None
    state = rename_keys(source_state, RULES)
    for key, value in state.items():
        if key.startswith(f"{_BOX_HEAD}fc_cls"):  # mmdet has the background last, and no box or mask for it
            state[key] = value.roll(-1, 0)
        elif key.startswith((f"{_BOX_HEAD}fc_reg", f"{_MASK_HEAD}conv_logits")):
            state[key] = value[4:] if "fc_reg" in key else value[1:]
    return ConvertedCheckpoint(state | NORMALIZATION, REQUIRED_SETTINGS)
