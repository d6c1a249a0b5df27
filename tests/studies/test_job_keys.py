"""What changes a job's key, and what does not."""

from pathlib import Path

import pytest
from pydantic import create_model

from grounding_zoo.configuration.loader import load_config
from grounding_zoo.configuration.schema import TrainConfig
from grounding_zoo.data.transforms import Flip
from grounding_zoo.plugins import load_plugins
from grounding_zoo.registry import TRANSFORMS
from grounding_zoo.studies.baseline_settings import ORIGINAL_DEFAULTS
from grounding_zoo.studies.plugin_sources import PluginSources
from grounding_zoo.studies.revisions import EVALUATION_REVISIONS, TRAINING_REVISIONS
from grounding_zoo.studies.settings import collect_settings
from tests.studies.helpers import CONFIG, get_job_keys, plan_study, write_dataset

PLUGIN = """
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

import key_helper
from grounding_zoo.data.readers.jsonl import JSONLines
from grounding_zoo.data.transforms import Flip
from grounding_zoo.evaluation import Metric
from grounding_zoo.registry import CAPTIONS, LAYERS, METRICS, NECKS, READERS, TRANSFORMS, resolve_component

@NECKS.register_module()
class KeyNeck(resolve_component(NECKS, {"type": "Average"})[0]): ...
@METRICS.register_module()
class KeyMetric(resolve_component(METRICS, {"type": "ReferringMetric"})[0]): ...
@READERS.register_module()
class KeyReader(JSONLines): ...
@TRANSFORMS.register_module()
class KeyFlip(Flip): ...
@HOOKS.register_module()
class KeyHook(Hook): ...
@LAYERS.register_module()
class KeyConv(torch.nn.Conv2d): ...
@CAPTIONS.register_module()
class KeyCaptions:
    def __call__(self, caption):
        return caption
"""


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("overrides", "expected_changes"),
    [
        ({}, [False, False]),
        ({"model.neck": "KeyNeck"}, [True, True]),
        ({"train.augment": "KeyFlip"}, [True, True]),
        ({"dataset.readers": "KeyReader"}, [True, True]),
        ({"captions": "KeyCaptions"}, [True, True]),
        ({"custom_hooks": "KeyHook"}, [True, True]),
        ({"model.neck": {"type": "FPN", "conv_cfg": {"type": "KeyConv"}}}, [True, True]),
        ({"dataset.metrics": "KeyMetric"}, [False, True]),
    ],
    ids=str,
)
def test_editing_an_imported_module_changes_the_keys_of_rows_that_use_the_plugin(overrides, expected_changes):
    write_dataset()
    files = {"key_plugin.py": PLUGIN, "key_helper.py": "import key_constants", "key_constants.py": "SCALE = 1"}
    write_files({f"plugin/{name}": text for name, text in files.items()})
    load_plugins(["plugin/key_plugin.py"])
    study = {"options": {"plugins": ["plugin/key_plugin.py"]}, "overrides": overrides}
    before = get_job_keys(**study)
    write_files({"plugin/key_constants.py": "SCALE = 2"})
    assert [old != new for old, new in zip(before, get_job_keys(**study), strict=True)] == expected_changes


def test_plugin_sources_follow_relative_lazy_and_dynamic_imports_but_not_libraries():
    files = {
        "key_entry.py": "import json, numpy, grounding_zoo.errors\nfrom key_package.parts import transform",
        "key_package/__init__.py": "",
        "key_package/parts/__init__.py": "",
        "key_package/parts/transform.py": (
            "import importlib\nfrom ..constants import SCALE\nfrom grounding_zoo.registry import TRANSFORMS\n"
            "@TRANSFORMS.register_module()\nclass KeyTransform:\n    def __call__(self, view, rng):\n"
            "        from . import lazy\n        import absent_module\n        import key_namespace.inner.leaf\n"
            "        importlib.import_module('key_dynamic')\n"
        ),
        "key_package/parts/lazy.py": "from . import transform",
        "key_package/constants.py": "SCALE = 1",
        "key_namespace/inner/leaf.py": "",
        "key_dynamic.py": "",
    }
    write_files(files | {"key_package/unused.py": "", "unused.py": ""})
    load_plugins(["key_entry.py"])
    actual = PluginSources(["key_entry.py"]).find_files(TRANSFORMS.module_dict["KeyTransform"])
    assert actual == {Path(name).resolve() for name in files}


def collect_values(config):
    return collect_settings(config, PluginSources()).values


def test_new_config_key_is_hashed_only_if_not_default(monkeypatch):
    config = load_config(CONFIG)

    def collect_with_new_key(default, **values):
        section = create_model("NewTrainConfig", __base__=TrainConfig, warmup=(int, default))
        config_type = create_model("NewConfig", __base__=type(config), train=(section, ...))
        return collect_values(config_type(**config.to_dict() | {"train": config.train.model_dump() | values}))

    released = collect_values(config)
    assert collect_with_new_key(0) == collect_with_new_key(0, warmup=0) == released
    assert collect_with_new_key(0, warmup=5) == released | {"train.warmup": 5}
    monkeypatch.setitem(ORIGINAL_DEFAULTS, "train.warmup", 0)
    assert collect_with_new_key(5) == released | {"train.warmup": 5}
    assert collect_with_new_key(5, warmup=0) == released


def test_new_argument_is_hashed_only_if_not_default(monkeypatch):
    config = load_config(CONFIG)
    released = collect_values(config)

    def collect_with_constructor(constructor, **arguments):
        monkeypatch.setattr(Flip, "__init__", constructor)
        train = config.train.model_copy(update={"augment": [{"type": "Flip", **arguments}]})
        return collect_values(config.model_copy(update={"train": train}))

    def add_argument(self, probability=0.5, axes=(1,)): ...
    def change_released_default(self, probability=0.25): ...
    def change_new_default(self, probability=0.5, axes=(0,)): ...

    assert collect_with_constructor(add_argument) == collect_with_constructor(add_argument, axes=[1]) == released
    assert collect_with_constructor(add_argument, axes=[0]) == released | {"train.augment.0.axes": [0]}
    assert collect_with_constructor(change_released_default) == released | {"train.augment.0.probability": 0.25}
    monkeypatch.setitem(ORIGINAL_DEFAULTS, "Flip.axes", [1])
    assert collect_with_constructor(change_new_default) == released | {"train.augment.0.axes": [0]}


def test_excluding_an_image_changes_the_keys():
    write_dataset()
    keys = get_job_keys()
    assert get_job_keys(overrides={"dataset.exclude": []}) == keys
    assert not set(get_job_keys(overrides={"dataset.exclude": ["train0.png"]})) & set(keys)


@pytest.mark.parametrize(
    ("table", "expected_changes"), [(TRAINING_REVISIONS, [True, True]), (EVALUATION_REVISIONS, [False, True])]
)
def test_revision_changes_only_selected_keys(monkeypatch, table, expected_changes):
    write_dataset()
    selected, other = get_job_keys(overrides={"seed": 1}), get_job_keys()
    monkeypatch.setitem(table, "fix", lambda config, source: config.seed == 1 and len(source.read("train")) == 2)
    assert [old != new for old, new in zip(selected, get_job_keys(overrides={"seed": 1}), strict=True)] == (
        expected_changes
    )
    assert get_job_keys() == other


@pytest.mark.parametrize(
    ("hooks", "training_count"), [([], 1), ([{"type": "EarlyStoppingHook", "monitor": "acc@0.5"}], 2)]
)
def test_validation_interval_affects_training_key_only_with_validation_hook(hooks, training_count):
    write_dataset()
    runs = plan_study(overrides={"custom_hooks": hooks}, vary={"train.validate_every": [2, 4]})
    assert len({run.evaluation_job.dependencies[0].directory for run in runs}) == training_count


def test_training_key_depends_on_weights_in_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_dataset()
    directories = set()
    for content in (b"first", b"second weights"):
        Path("weights.pth").write_bytes(content)
        (run,) = plan_study(overrides={"model.backbone.pretrained": "~/weights.pth"})
        directories.add(run.evaluation_job.dependencies[0].directory)
    assert len(directories) == 2
