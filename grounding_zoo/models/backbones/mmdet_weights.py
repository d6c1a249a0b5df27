"""Loads the checkpoints that an ``init_cfg`` names into an mmdet backbone, and checks their coverage."""

from collections.abc import Mapping
from typing import Any

from mmengine.config import ConfigDict
from mmengine.model import initialize
from torch import Tensor, nn

from grounding_zoo.compat.checkpoints import patch_checkpoint_reader, supply_checkpoint
from grounding_zoo.errors import ZooError, format_truncated_list, make_unknown_name_error, summarize_exception
from grounding_zoo.io.serialization import read_weights
from grounding_zoo.io.state_dicts import normalize_key, require_state_dict
from grounding_zoo.models.adapters.mmdet import wrap_mmdet_errors
from grounding_zoo.models.backbones.init_cfg import InitConfig, WeightSource
from grounding_zoo.models.coverage import (
    compute_pretrained_coverage,
    load_pretrained_state,
    select_prefix,
    strip_prefix,
)

# These arguments add layers that classification checkpoints do not have.
EXTENSION_ARGUMENTS = ("dcn", "plugins", "sac", "rfp_inplanes")


def load_mmdet_weights(body: nn.Module, arguments: Mapping[str, Any], config: InitConfig) -> None:
    """Initialize ``body`` as mmengine would, and raise a ``ZooError`` if a learned tensor is not loaded.

    Args:
        body: The backbone.
        arguments: Its constructor arguments, without ``init_cfg``.
        config: Its parsed ``init_cfg``. Later sources overwrite earlier ones, and the coverage is that of all of them.
    """
    target = f"the backbone mmdet.{type(body).__name__}"
    children = dict(body.named_children())
    state: dict[str, Tensor] = {}
    for source in config.sources:
        if source.submodule and source.submodule not in children:
            raise make_unknown_name_error("submodule in init_cfg.override", source.submodule, children)
        module = body.get_submodule(source.submodule)
        source_state = strip_prefix(_read_state(source), module, source.checkpoint)
        if source.submodule:
            load_pretrained_state(module, source_state, source.checkpoint, f"{source.submodule} of {target}")
            source_state = module.state_dict(prefix=f"{source.submodule}.")
        elif len(config.sources) > 1 and not source_state.keys() & body.state_dict().keys():
            compute_pretrained_coverage(body, source_state).require_complete(source.checkpoint, target)
        state |= source_state
    if not config.is_pretrained:
        return

    with wrap_mmdet_errors(type(body).__name__):
        initialized, state = _convert_state(body, arguments, config, state)
        optional = _find_optional_keys(body, arguments)
    checkpoints = ", ".join(source.checkpoint for source in config.sources)
    load_pretrained_state(initialized, state, checkpoints, target, optional)
    with wrap_mmdet_errors(type(body).__name__):
        for override in config.overrides:
            initialize(initialized, {"type": "Constant", "val": 0, "override": override})  # no layer: only the override
    body.load_state_dict(initialized.state_dict())


def _read_state(source: WeightSource) -> dict[str, Tensor]:
    from mmengine.runner import CheckpointLoader

    try:
        with patch_checkpoint_reader(read_weights), wrap_mmdet_errors("Pretrained"):
            content = CheckpointLoader.load_checkpoint(source.checkpoint, map_location="cpu")
    except (ImportError, ValueError) as error:  # ZooError is a ValueError
        cause = summarize_exception(error.__cause__ or error)
        raise ZooError(
            f"Cannot load the backbone's weights, {source.checkpoint}: {cause}\n"
            "Pass a local copy with -o model.backbone.init_cfg.checkpoint=FILE."
        ) from None
    state = require_state_dict(content, source.checkpoint)
    if not source.prefix:
        return state
    if selected := select_prefix(state, normalize_key(f"{source.prefix.removesuffix('.')}.")):
        return selected
    raise ZooError(
        f"init_cfg has prefix={source.prefix!r}, but the keys in {source.checkpoint} start with "
        f"{format_truncated_list(sorted({key.partition('.')[0] for key in state}), 8)}."
    )


def _convert_state(
    body: nn.Module, arguments: Mapping[str, Any], config: InitConfig, state: dict[str, Tensor]
) -> tuple[nn.Module, dict[str, Tensor]]:
    """Run ``init_weights`` on a new backbone, and intercept the state dict that it would load.

    Returns:
        The new backbone, whose extension layers have the initial values of a pretrained model; and ``state`` after
        the backbone's own conversions, such as ``convert_weights`` and the resizing of position biases.
    """
    pretrained = ConfigDict(type="Pretrained", checkpoint="in-memory")
    init_cfg = [*config.initializers, pretrained] if config.initializers else pretrained
    module: Any = type(body)(**arguments, init_cfg=init_cfg)
    if hasattr(module, "convert_weights"):
        is_converted = len(state.keys() & body.state_dict().keys()) > len(body.state_dict()) // 2
        module.convert_weights = module.convert_weights and not is_converted
        if _is_swin(module) and not module.convert_weights:
            # Swin takes only keys under "backbone.", and raises KeyError for a position bias table that it lacks.
            unknown_tables = {key for key in state if key.endswith("bias_table")} - body.state_dict().keys()
            state = {f"backbone.{key}": tensor for key, tensor in state.items() if key not in unknown_tables}
    converted: dict[str, Tensor] = {}

    def intercept_state(_: nn.Module, incoming: dict[str, Tensor], *__: Any) -> None:
        converted.update(incoming)
        incoming.clear()

    with module.register_load_state_dict_pre_hook(intercept_state), supply_checkpoint({"state_dict": state}):
        module.init_weights()
    return module, converted


def _find_optional_keys(body: nn.Module, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the prefixes of the layers that mmdet adds to the classification architecture."""
    optional: list[str] = []
    if _is_swin(body):
        optional += [f"norm{index}." for index in range(len(body.get_submodule("stages")._modules))]
    if any(arguments.get(name) for name in EXTENSION_ARGUMENTS):
        base = type(body)(**{name: value for name, value in arguments.items() if name not in EXTENSION_ARGUMENTS})
        optional += body.state_dict().keys() - base.state_dict().keys()
    return tuple(optional)


def _is_swin(module: nn.Module) -> bool:
    return type(module).__name__ == "SwinTransformer"
