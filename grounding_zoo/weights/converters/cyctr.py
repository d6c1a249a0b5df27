"""Converts CyCTR's published checkpoints, and PFENet's deep-stem ImageNet ResNets, which initialize it."""

import re
from typing import Any

from grounding_zoo.errors import ZooError
from grounding_zoo.io.state_dicts import find_state_dict
from grounding_zoo.weights.converters.key_mapping import IMAGENET_NORMALIZATION, ConvertedCheckpoint, Rule, rename_keys

# timm keeps the stem's first five layers in one Sequential.
_STEM_NAMES = {
    "conv1": "conv1.0",
    "bn1": "conv1.1",
    "conv2": "conv1.3",
    "bn2": "conv1.4",
    "conv3": "conv1.6",
    "bn3": "bn1",
}
RESNET_RULES: list[Rule] = [
    (r"(conv|bn)\d", lambda match: f"backbone.body.{_STEM_NAMES[match[0]]}"),
    ("layer", "backbone.body.layer"),
    ("fc", None),
]
REQUIRED_SETTINGS = {"backbone.output_stride": 8}
RELEASED_SETTINGS = {
    "head.token_flags": "released",
    "image.multiple": 8,
    "image.antialias": False,
    "image.test_padding": "black",
    "image.map_back": "canvas",
}
_LAYERS_PREFIX = "head.transformer.layers"
_SELF_ALIGNMENT_NAMES = {
    "sampling_offsets": "offsets",
    "attention_weights": "weights",
    "value_proj": "value",
    "output_proj": "output",
}
_CROSS_ALIGNMENT_NAMES = {"q_fc": "query", "k_fc": "key", "v_fc": "value", "proj": "output"}
_SUBLAYERS = ("self_alignment", "self_ffn", "cross_alignment", "cross_ffn")


def _rename_ffn(match: re.Match[str]) -> str:
    layer, ffn_index = divmod(int(match[1]), 2)
    return f"{_LAYERS_PREFIX}.{layer}.{_SUBLAYERS[2 * ffn_index + 1]}.{'contract' if match[2] == '1' else 'expand'}"


RULES: list[Rule] = [
    (r"adjust_feature_supp\.0", "prompt_encoder.reduction.conv"),
    (r"adjust_feature_qry\.0", "head.reduction.conv"),
    (r"qry_merge_feat\.0", "head.merge_query"),
    (r"supp_merge_feat\.0", "head.merge_support"),
    ("addtional_proj", None),
    (
        r"transformer\.qry_self_layers\.(\d+)\.(\w+)",
        lambda match: f"{_LAYERS_PREFIX}.{match[1]}.self_alignment.{_SELF_ALIGNMENT_NAMES[match[2]]}",
    ),
    (
        r"transformer\.cross_layers\.(\d+)\.(\w+)",
        lambda match: f"{_LAYERS_PREFIX}.{match[1]}.cross_alignment.attention.{_CROSS_ALIGNMENT_NAMES[match[2]]}",
    ),
    (r"transformer\.ffns\.(\d+)\.layers\.(0\.0|1)", _rename_ffn),
    (
        r"transformer\.layer_norms\.(\d+)",
        lambda match: f"{_LAYERS_PREFIX}.{int(match[1]) // 4}.{_SUBLAYERS[int(match[1]) % 4]}.norm",
    ),
    ("transformer", "head.transformer"),
    ("merge_multi_lvl_reduce", "head.project"),
    ("(merge_multi_lvl_sum|merge_res)", "head.residual"),
    ("cls", "head.classifier"),
    ("pred_supp_qry_proj", "head.auxiliary.project"),
    ("supp_init_merge", "head.auxiliary.merge"),
    ("supp_beta_conv", "head.auxiliary.residual"),
    ("supp_cls", "head.auxiliary.classifier"),
]


def convert(content: dict[str, Any]) -> ConvertedCheckpoint | None:
    source_state = find_state_dict(content)
    if "adjust_feature_supp.0.weight" not in source_state:
        return None
    if len(source_state.get("transformer.qry_self_layers.0.sampling_offsets.weight", ())) == 18:
        raise ZooError(
            "These weights are from CyCTR's first release (December 2021), which took the query's padding from its "
            "ground truth, also at test time. Their metrics depend on that leak. Use the weights of February 2022."
        )
    backbone_state = {
        key.removeprefix("backbone.body."): value for key, value in source_state.items() if key.startswith("backbone.")
    }
    head_state = {key: value for key, value in source_state.items() if not key.startswith("backbone.")}
    state = rename_keys(backbone_state, RESNET_RULES) | rename_keys(head_state, RULES)
    state |= {key: value.flatten(1) for key, value in state.items() if key.startswith("head.merge_")}
    requires = REQUIRED_SETTINGS | {"width": len(source_state["adjust_feature_supp.0.weight"])}
    if "merge_res.0.weight" in source_state:
        requires["head.transformer"] = False
    return ConvertedCheckpoint(state | IMAGENET_NORMALIZATION, requires, trained_with=RELEASED_SETTINGS)


def convert_resnet(content: dict[str, Any]) -> ConvertedCheckpoint | None:
    state = find_state_dict(content)
    if not {"conv3.weight", "bn3.running_mean", "layer1.0.conv1.weight"} <= state.keys():
        return None
    return ConvertedCheckpoint(rename_keys(state, RESNET_RULES) | IMAGENET_NORMALIZATION)
