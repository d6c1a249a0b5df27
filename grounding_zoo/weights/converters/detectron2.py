"""Converts the ResNet and FPN in detectron2's .pkl files."""

import re
from typing import Any

from grounding_zoo.io.state_dicts import find_state_dict
from grounding_zoo.weights.converters.key_mapping import ConvertedCheckpoint, Rule, rename_keys

# The stride is in each block's first conv, and the image is BGR.
REQUIRED_SETTINGS = {"backbone.type": "mmdet.ResNet", "backbone.style": "caffe", "image.bgr": True}


def _rename_block(match: re.Match[str]) -> str:
    stage, block, conv, is_norm = match.groups()
    if conv == "shortcut":
        name = "downsample.1" if is_norm else "downsample.0"
    else:
        name = conv.replace("conv", "bn") if is_norm else conv
    return f"backbone.body.layer{int(stage) - 1}.{block}.{name}"


RULES: list[Rule] = [
    (r"backbone\.bottom_up\.stem\.conv1\.norm", "backbone.body.bn1"),
    (r"backbone\.bottom_up\.stem\.conv1", "backbone.body.conv1"),
    (r"backbone\.bottom_up\.res(\d)\.(\d+)\.(conv\d|shortcut)(\.norm)?", _rename_block),
    (r"backbone\.fpn_lateral(\d)", lambda match: f"neck.0.body.inner_blocks.{int(match[1]) - 2}.0"),
    (r"backbone\.fpn_output(\d)", lambda match: f"neck.0.body.layer_blocks.{int(match[1]) - 2}.0"),
    (r"(proposal_generator|roi_heads|sem_seg_head|pixel_mean|pixel_std)", None),
]


def convert(content: dict[str, Any]) -> ConvertedCheckpoint | None:
    state = find_state_dict(content)
    if "backbone.bottom_up.stem.conv1.weight" not in state:
        return None
    return ConvertedCheckpoint(rename_keys(state, RULES), REQUIRED_SETTINGS)
