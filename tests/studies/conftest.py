import sys
from pathlib import Path

import pytest
from mmengine.registry import HOOKS

from grounding_zoo.registry import LAYERS, REGISTRIES


@pytest.fixture(autouse=True)
def unload_plugins(tmp_path, monkeypatch):
    """Remove the modules and components that a test loads from its directory."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    names = [name for name, module in list(sys.modules.items()) if is_module_in(module, tmp_path)]
    for registry in (*REGISTRIES, LAYERS, HOOKS):
        for key, component in list(registry.module_dict.items()):
            if component.__module__ in names:
                del registry.module_dict[key]
    for name in names:
        del sys.modules[name]


def is_module_in(module, directory):
    return Path(str(getattr(module, "__dict__", {}).get("__file__"))).is_relative_to(directory)
