"""Rejects optimizer settings that mmengine or PyTorch would ignore, or report without naming the key."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from mmengine.registry import OPTIMIZERS
from mmengine.utils.dl_utils import mmcv_full_available
from torch import nn

from grounding_zoo.configuration.schema import OptimConfig
from grounding_zoo.contracts import is_built_in
from grounding_zoo.errors import ZooError, make_unknown_name_error
from grounding_zoo.registry import BACKBONES, FUSIONS, HEADS, NECKS, PROMPT_ENCODERS, register_layers
from grounding_zoo.utils.console import log_info

# Each multiplier that mmengine's DefaultOptimWrapperConstructor reads, with the optimizer argument that it scales.
PARAMWISE_MULTIPLIERS = {
    "bias_lr_mult": "lr",
    "dcn_offset_lr_mult": "lr",
    "bias_decay_mult": "weight_decay",
    "norm_decay_mult": "weight_decay",
    "dwconv_decay_mult": "weight_decay",
    "flat_decay_mult": "weight_decay",
}
CUSTOM_KEY_MULTIPLIERS = {"lr_mult": "lr", "decay_mult": "weight_decay"}


def check_optimizer_config(config: OptimConfig, model: nn.Module) -> None:
    """Raise ``ZooError`` for an invalid or ineffective key in ``optim_wrapper``.

    Args:
        config: The ``optim_wrapper`` section.
        model: The model whose parameter names ``custom_keys`` must match.
    """
    _check_arguments(config.optimizer, "optim_wrapper.optimizer")
    _check_paramwise(config.paramwise_cfg, config.optimizer, model, "optim_wrapper.paramwise_cfg")
    for name, separate in config.separate.items():
        prefix = f"optim_wrapper.separate.{name}"
        if parent := next((other for other in config.separate if name.startswith(f"{other}.")), None):
            raise ZooError(
                f"optim_wrapper.separate has both '{parent}' and its submodule '{name}', so two optimizers would "
                "update the same parameters."
            )
        _check_arguments(separate.optimizer, f"{prefix}.optimizer")
        if separate.paramwise_cfg is not None:
            _check_paramwise(separate.paramwise_cfg, separate.optimizer, model, f"{prefix}.paramwise_cfg")


def _get_parameters(optimizer: Mapping[str, Any]) -> dict[str, inspect.Parameter]:
    """Return the optimizer's constructor parameters after ``params``."""
    name = optimizer.get("type")
    if not isinstance(name, str) or name not in OPTIMIZERS.module_dict:
        raise make_unknown_name_error("optimizer", name, OPTIMIZERS.module_dict)
    return dict(list(inspect.signature(OPTIMIZERS.module_dict[name]).parameters.items())[1:])


def _check_arguments(optimizer: Mapping[str, Any], prefix: str) -> None:
    parameters = _get_parameters(optimizer)
    accepts_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for key, value in optimizer.items():
        if key in parameters:
            _check_not_string(value, parameters[key].default, f"{prefix}.{key}")
        elif key != "type" and not accepts_any_name:
            raise make_unknown_name_error(f"{optimizer['type']} argument in {prefix}", key, parameters)


def _check_not_string(value: Any, default: Any, key: str) -> None:
    if isinstance(value, str) and isinstance(default, int | float | tuple):
        raise ZooError(f"{key} is the string {value!r}, but must be a value such as {default!r}, without quotes.")


def _check_paramwise(paramwise: Mapping[str, Any], optimizer: Mapping[str, Any], model: nn.Module, prefix: str) -> None:
    valid_keys = ("custom_keys", "bypass_duplicate", *PARAMWISE_MULTIPLIERS)
    for key, value in paramwise.items():
        if key not in valid_keys:
            raise make_unknown_name_error(f"key in {prefix}", key, valid_keys)
        if key in PARAMWISE_MULTIPLIERS and value is not None:
            _check_multiplier(value, PARAMWISE_MULTIPLIERS[key], optimizer, f"{prefix}.{key}")
    if paramwise.get("dcn_offset_lr_mult") is not None and not mmcv_full_available():
        raise ZooError(
            f"{prefix}.dcn_offset_lr_mult applies only to mmcv's compiled operators, which are not installed. "
            "Use custom_keys=dict(conv_offset=dict(lr_mult=...))."
        )
    custom_keys = paramwise.get("custom_keys", {})
    if not isinstance(custom_keys, dict):
        raise ZooError(f"{prefix}.custom_keys must be a dict, but is {custom_keys!r}.")
    parameter_names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for key, options in custom_keys.items():
        _check_group_options(options, optimizer, f"{prefix}.custom_keys.{key}")
        if not any(str(key) in name for name in parameter_names):
            _check_unmatched_key(str(key), parameter_names, f"{prefix}.custom_keys")


def _check_multiplier(value: Any, argument: str, optimizer: Mapping[str, Any], key: str) -> None:
    if not isinstance(value, int | float) or value < 0:
        raise ZooError(f"{key} must be a non-negative number, but is {value!r}.")
    if optimizer.get(argument) is None:
        raise ZooError(f"{key} multiplies the optimizer's {argument}, which the config does not set.")


def _check_group_options(options: Any, optimizer: Mapping[str, Any], prefix: str) -> None:
    """Validate options that mmengine copies into a parameter group, where PyTorch ignores unknown ones."""
    if not isinstance(options, dict):
        raise ZooError(f"{prefix} must be a dict such as dict(lr_mult=0.1), but is {options!r}.")
    parameters = _get_parameters(optimizer)
    for key, value in options.items():
        if argument := CUSTOM_KEY_MULTIPLIERS.get(key):
            _check_multiplier(value, argument, optimizer, f"{prefix}.{key}")
            if argument in options:
                raise ZooError(f"{prefix} sets both {key} and {argument}. Remove one.")
        elif key in parameters:
            _check_not_string(value, parameters[key].default, f"{prefix}.{key}")
        elif key not in optimizer:
            if isinstance(value, dict):
                raise ZooError(
                    f"{prefix}.{key} is a nested dict. A custom key that contains a dot must be one string, as in "
                    "custom_keys={'backbone.body': {'lr_mult': 0.1}}."
                )
            raise make_unknown_name_error(f"key in {prefix}", key, (*CUSTOM_KEY_MULTIPLIERS, *parameters))


def _check_unmatched_key(key: str, parameter_names: Sequence[str], prefix: str) -> None:
    """Allow a key that can name a module of another variant, since ablations inherit the keys of their baseline."""
    segments = [segment for segment in key.split(".") if segment]
    paths = [name.split(".") for name in parameter_names]
    suggestions = [".".join(path[: path.index(segments[-1]) + 1]) for path in paths if _is_subsequence(segments, path)]
    known_names = _collect_attribute_names().union(*paths)
    if not suggestions and all(part.isdigit() or any(part in name for name in known_names) for part in segments):
        log_info(f"'{key}' in {prefix} matches no parameter of this model.")
        return
    candidates = {".".join(path[start : start + len(segments)]) for path in paths for start in range(len(path))}
    suggestions = suggestions or get_close_matches(key, sorted(candidates), n=1)
    hint = f"Did you mean '{suggestions[0]}'?" if suggestions else f"Parameter names look like '{parameter_names[0]}'."
    raise ZooError(f"'{key}' in {prefix} matches no parameter of this model. {hint}")


def _is_subsequence(items: Iterable[str], sequence: Iterable[str]) -> bool:
    remaining = iter(sequence)
    return all(item in remaining for item in items)


def _collect_attribute_names() -> set[str]:
    """Return the attributes that the built-in module classes and the registered components assign."""
    register_layers()
    classes: set[Any] = set()
    for registry in (BACKBONES, PROMPT_ENCODERS, FUSIONS, NECKS, HEADS):
        registry.import_from_location()
        classes.update(registry.module_dict.values())
    pending: list[type] = [nn.Module]
    while pending:
        subclasses: list[type] = pending.pop().__subclasses__()
        classes.update(filter(is_built_in, subclasses))
        pending += subclasses
    return {name for module_class in classes for name in getattr(module_class, "__static_attributes__", ())}
