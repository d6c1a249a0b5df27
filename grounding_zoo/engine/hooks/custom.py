"""The hooks of ``custom_hooks``: their validation, and the state that they store in checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.hooks import CheckpointHook, DistSamplerSeedHook, EarlyStoppingHook, EMAHook, Hook, ParamSchedulerHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner, get_priority
from mmengine.utils import is_method_overridden
from torch import Tensor

from grounding_zoo.configuration.schema import Config
from grounding_zoo.errors import ZooError, summarize_exception
from grounding_zoo.registry import build, resolve_component

VALIDATION_STAGES = frozenset({"before_val", "before_val_epoch", "after_val_epoch", "after_val"})
UNSUPPORTED_STAGES = frozenset(
    {"before_val_iter", "after_val_iter", *(stage for stage in Hook.stages if "_test" in stage)}
)
UNSUPPORTED_HOOKS = {
    CheckpointHook: "it writes mmengine's checkpoint format. Use train.save_every, train.keep and train.best_by",
    EMAHook: "it rewrites the checkpoint's state_dict. Use train.ema",
    ParamSchedulerHook: "the schedulers would step twice. Remove it, and use param_scheduler",
    DistSamplerSeedHook: "the sampler already derives each epoch's order from the config's seed. Remove it",
}


def check_custom_hooks(config: Config) -> None:
    """Raise ``ZooError`` for an entry of ``custom_hooks`` that cannot work, without building it."""
    for entry in config.custom_hooks:
        component, _ = resolve_component(HOOKS, entry)
        if isinstance(component, type):
            _check_hook_class(component, entry["type"])


def build_custom_hooks(config: Config) -> list[Hook]:
    """Build ``custom_hooks``. As in mmengine, an entry's ``priority`` overrides that of its class."""
    check_custom_hooks(config)
    hooks = []
    for entry in config.custom_hooks:
        try:
            hook = build(HOOKS, {key: value for key, value in entry.items() if key != "priority"})
            if "priority" in entry:
                hook.priority = get_priority(entry["priority"])
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise ZooError(f"Cannot build {entry} in custom_hooks: {summarize_exception(error)}") from error
        _check_hook_class(type(hook), entry["type"])  # the registered component may be a factory function
        hooks.append(hook)
    return hooks


def _check_hook_class(hook_class: type, name: str) -> None:
    if not issubclass(hook_class, Hook):
        raise ZooError(f"{name} in custom_hooks must be a subclass of mmengine.hooks.Hook.")
    for base, reason in UNSUPPORTED_HOOKS.items():
        if issubclass(hook_class, base):
            raise ZooError(f"{name} in custom_hooks is not supported: {reason}.")
    stages = set(Hook.get_triggered_stages(hook_class))
    if stages and stages <= UNSUPPORTED_STAGES:
        raise ZooError(
            f"{name} in custom_hooks would never run: it overrides only {', '.join(sorted(stages))}, which training "
            "does not call. Use after_val_epoch for the metrics, or register a Metric to see each prediction."
        )


def uses_validation(hooks: Sequence[Hook]) -> bool:
    """Return whether a validation calls any of ``hooks``, and so may change their state."""
    return any(VALIDATION_STAGES.intersection(hook.get_triggered_stages()) for hook in hooks)


def depends_on_validation(config: Config) -> bool:
    """Return whether a hook overrides a validation method, through which validation can affect the trained weights."""
    components = (resolve_component(HOOKS, entry)[0] for entry in config.custom_hooks)
    return any(
        isinstance(component, type)
        and issubclass(component, Hook)
        and any(is_method_overridden(stage, Hook, component) for stage in VALIDATION_STAGES)
        for component in components
    )


def list_early_stopping_hooks(hooks: Sequence[Hook]) -> list[EarlyStoppingHook]:
    return [hook for hook in hooks if isinstance(hook, EarlyStoppingHook)]


def collect_hook_state(runner: Runner, step: int, state_dict: Mapping[str, Tensor]) -> dict[str, Any]:
    """Call ``before_save_checkpoint``, and return the hooks' checkpoint dict without its ``state_dict``."""
    checkpoint = _make_hook_checkpoint(runner, step, state_dict)
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    weights = checkpoint.pop("state_dict", {})
    if weights.keys() != state_dict.keys() or any(weights[key] is not value for key, value in state_dict.items()):
        raise ZooError(
            "A hook's before_save_checkpoint changed checkpoint['state_dict'], which is read-only. "
            "Store the hook's data under another key."
        )
    # EarlyStoppingHook does not save its counters, so a resumed run would stop at another step.
    if hooks := list_early_stopping_hooks(runner.hooks):
        checkpoint["early_stopping"] = {
            _get_counter_key(runner, hook): (hook.best_score, hook.wait_count) for hook in hooks
        }
    return _copy_plain_data(checkpoint, "checkpoint")


def restore_hook_state(runner: Runner, step: int, state_dict: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Call ``after_load_checkpoint`` with a result of ``collect_hook_state``, which may be empty."""
    checkpoint = _make_hook_checkpoint(runner, step, state_dict) | _copy_plain_data(state, "checkpoint")
    counters = checkpoint.get("early_stopping", {})
    for hook in list_early_stopping_hooks(runner.hooks):
        if (key := _get_counter_key(runner, hook)) in counters:
            hook.best_score, hook.wait_count = counters[key]
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)


def _get_counter_key(runner: Any, hook: EarlyStoppingHook) -> tuple[Any, ...]:
    """Identify what the hook's best score was measured on. A resume may change the validation data."""
    dataset = runner.config.dataset
    return hook.monitor, hook.rule, dataset.val, dataset.episodes


def _make_hook_checkpoint(runner: Runner, step: int, state_dict: Mapping[str, Tensor]) -> dict[str, Any]:
    return {"meta": {"iter": step, "epoch": step // runner.train_loop.epoch_length}, "state_dict": dict(state_dict)}


def _copy_plain_data(value: Any, path: str) -> Any:
    """Copy ``value`` using only types that load without running code. ``path`` names it in an error."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {_copy_plain_data(key, path): _copy_plain_data(item, f"{path}[{key!r}]") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy_plain_data(item, f"{path}[{index}]") for index, item in enumerate(value))
    raise ZooError(
        f"A hook's before_save_checkpoint stored a value of type {type(value).__name__} in {path}, which cannot be "
        "loaded safely. Store tensors, numbers, strings, None, and lists, tuples or dicts of them."
    )
