"""Converts NICE's published checkpoint: three state dicts, half of whose values are unused."""

from typing import Any

from grounding_zoo.io.state_dicts import find_state_dict
from grounding_zoo.weights.converters import detectron2
from grounding_zoo.weights.converters.key_mapping import ConvertedCheckpoint, Rule, rename_keys

_SOURCE_LAYER = r"encoder\.layers\.(\d+)\."
_TARGET_LAYER = r"head.aggregation.layers.\1."
_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "o": "output"}

RELEASED_SETTINGS = {
    "head.queries": "token",
    "head.attend": "outside",
    "head.center": "binary",
    "head.box_frame": "image",
}
RULES: dict[str, list[Rule]] = {
    "model_state": [
        (r"localization_fpn\.convs_all_levels\.(\d)", lambda match: f"head.semantic_fpn.branches.p{int(match[1]) + 2}"),
        (r"localization_fpn\.conv_pred", "head.semantic_fpn.output"),
        (r"localization_fpn\.aux_convs", None),
        (r"text_linear", "head.text"),
        (r"mask_linear", "head.aggregation.kernels.0"),
        (_SOURCE_LAYER + "mask_linear", lambda match: f"head.aggregation.kernels.{int(match[1]) + 1}"),
        *(
            (rf"{_SOURCE_LAYER}enc_att\.attention\.fc_{old}", f"{_TARGET_LAYER}attention.{new}")
            for old, new in _PROJECTIONS.items()
        ),
        (_SOURCE_LAYER + r"enc_att\.layer_norm", _TARGET_LAYER + "inner_norm"),
        (_SOURCE_LAYER + "lnorm2", _TARGET_LAYER + "outer_norm"),
        (_SOURCE_LAYER + r"pwff\.fc1", _TARGET_LAYER + "ffn.expand"),
        (_SOURCE_LAYER + r"pwff\.fc2", _TARGET_LAYER + "ffn.contract"),
        (_SOURCE_LAYER + r"pwff\.layer_norm", _TARGET_LAYER + "ffn.norm"),
        (r"encoder\.fcos_head\.bbox_tower", "head.localization.tower"),
        (r"encoder\.fcos_head\.bbox_pred", "head.localization.conv"),
        (r"encoder\.fcos_head\.scale\.scale", "head.localization.scale"),
    ],
    "fpn_model_state": [(r"pixel_(mean|std)", r"normalize.\1"), ("fpn_wrapper", None), *detectron2.RULES],
    "bert_model_state": [
        (r"model\.bert\.(pooler|encoder\.(visn_fc|cross_layers|single_layers))", None),
        (r"model\.bert", "prompt_encoder.body"),
    ],
}


def convert(content: dict[str, Any]) -> ConvertedCheckpoint | None:
    if not RULES.keys() <= content.keys():
        return None
    state: dict[str, Any] = {}
    for name, rules in RULES.items():
        state |= rename_keys(find_state_dict(content[name]), rules)
    normalization = {key: value.flatten() for key, value in state.items() if key.startswith("normalize.")}
    return ConvertedCheckpoint(state | normalization, detectron2.REQUIRED_SETTINGS, trained_with=RELEASED_SETTINGS)
