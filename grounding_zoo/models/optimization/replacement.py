"""Replaces submodules with instances of an optimized subclass."""

import weakref
from collections.abc import Callable

from torch import nn


def create_replacement[T: nn.Module](module: nn.Module, subclass: type[T]) -> T:
    """Return an instance of ``subclass`` that shares the parameters, buffers, hooks and mode of ``module``.

    So ``state_dict`` keys, optimizers and hook handles stay valid. A reference to ``module`` that is not a registered
    submodule, such as an item of a plain list, still follows ``train()`` and ``to()``.
    """
    replacement = subclass.__new__(subclass)
    replacement.__dict__ = module.__dict__
    return replacement


def replace_modules(root: nn.Module, convert: Callable[[nn.Module], nn.Module | None]) -> None:
    """Replace submodules of ``root`` in place, under the same names and in the same order.

    Args:
        root: The module to search. It is not replaced itself.
        convert: Returns a submodule's replacement, or None to keep it. It is called once for a submodule that has
            several parents, which then share the replacement.
    """
    # The keys are weak so that each replaced module is freed before the next one is converted.
    replacements = weakref.WeakKeyDictionary[nn.Module, nn.Module | None]()

    def replace_children(parent: nn.Module) -> None:
        for name, child in parent._modules.items():  # named_children() omits a module's second name
            if child is None:
                continue
            if child not in replacements:
                replacements[child] = convert(child)
                replace_children(child)
            if (replacement := replacements[child]) is not None:
                parent._modules[name] = replacement
                _rebind_load_hooks(replacement)

    replace_children(root)


def _rebind_load_hooks(module: nn.Module) -> None:
    """Point the ``load_state_dict`` pre-hooks, which hold a weak reference to their module, at ``module``."""
    for hook in module._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            vars(hook)["module"] = weakref.ref(module)
