"""Imports in plugins, and the messages for plugins that fail to load."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from grounding_zoo import ZooError
from grounding_zoo.plugins import PluginAwareCallable, load_plugins
from grounding_zoo.registry import CAPTIONS

REGISTRATION = """from grounding_zoo.registry import CAPTIONS
@CAPTIONS.register_module()
class {}:
    pass
"""
IMPORTING_PLUGIN = """from sample_eager import OFFSET
def compute_value():
    import sample_lazy
    return OFFSET + sample_lazy.VALUE
"""


@pytest.fixture(autouse=True)
def unload_plugins():
    yield
    CAPTIONS.module_dict.pop("SampleCaption", None)
    for name in [name for name in sys.modules if name.startswith("sample_")]:
        del sys.modules[name]


def write_modules(directory, **sources):
    Path(directory).mkdir(exist_ok=True)
    for name, source in sources.items():
        Path(directory, f"{name}.py").write_text(source)


def write_importing_plugin(directory):
    write_modules(directory, sample_plugin=IMPORTING_PLUGIN, sample_eager="OFFSET = 40", sample_unused="")
    write_modules(directory, sample_lazy="from sample_nested import VALUE", sample_nested="VALUE = 2")


@pytest.mark.parametrize(("directory", "name"), [("plugins", "plugins/sample_plugin.py"), (".", "sample_plugin")])
def test_plugin_imports_siblings_without_changing_sys_path(directory, name, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    original_path = list(sys.path)
    write_importing_plugin(directory)
    load_plugins([name, name])
    assert find_spec("sample_unused") is None
    monkeypatch.chdir(tmp_path.parent)
    assert sys.modules["sample_plugin"].compute_value() == 42
    assert sys.path == original_path


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start_method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_plugin_imports_siblings_in_a_worker(start_method):
    write_importing_plugin("plugins")
    load_plugins(["plugins/sample_plugin.py"])
    function = PluginAwareCallable(sys.modules["sample_plugin"].compute_value)
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as executor:
        assert executor.submit(function).result() == 42


def test_two_siblings_with_one_name_are_rejected():
    write_modules("first", sample_first="import sample_helper", sample_helper="")
    write_modules("second", sample_second="import sample_helper", sample_helper="")
    with pytest.raises(ZooError, match="would both be imported as 'sample_helper'"):
        load_plugins(["first/sample_first.py", "second/sample_second.py"])


def test_import_error_names_the_line_and_the_corrected_plugin_loads(gzoo):
    write_modules(".", sample_plugin=REGISTRATION.format("SampleCaption") + "1 / 0\n")
    assert gzoo.expect_error("list", "--plugin", "sample_plugin.py") == (
        "error: Cannot load the plugin 'sample_plugin.py': ZeroDivisionError: division by zero "
        "(sample_plugin.py, line 5)\n"
    )
    write_modules(".", sample_plugin=REGISTRATION.format("SampleCaption"))
    load_plugins(["sample_plugin.py"])
    assert "SampleCaption" in CAPTIONS.module_dict


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\ndef broken(:", r"SyntaxError: .*sample_plugin\.py, line 2"),
        ("import sample_missing", r"No module named 'sample_missing' \(sample_plugin\.py, line 1\)"),
        (REGISTRATION.format("NounCaptions"), r"'NounCaptions' is already registered by grounding_zoo.*force=True"),
    ],
)
def test_invalid_plugin_names_the_cause(source, expected):
    write_modules(".", sample_plugin=source)
    with pytest.raises(ZooError, match=expected):
        load_plugins(["sample_plugin.py"])
