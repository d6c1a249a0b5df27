"""Config files, overrides and plugins."""

import subprocess
import sys
from pathlib import Path

import pytest

from grounding_zoo import ZooError, catalog
from grounding_zoo.configuration.loader import ConfigOverrides, load_config
from grounding_zoo.configuration.overrides import parse_overrides
from grounding_zoo.registry import NECKS, REGISTRIES


def load_tiny_config(*options, **changes):
    return load_config("lgfpn_tiny_shapes", ConfigOverrides(parse_overrides(options), **changes))


def test_new_type_drops_old_arguments_in_any_order():
    assert load_tiny_config("model.neck.type=FPN").model.neck == [{"type": "FPN"}]
    assert (
        load_tiny_config("model.neck.type=LGFPN").model.neck
        == load_tiny_config().model.neck
        == [{"type": "LGFPN", "depth": 2}]
    )
    neck = load_tiny_config("model.neck.level=p3", "model.neck.type=SingleScale").model.neck
    assert neck == [{"type": "SingleScale", "level": "p3"}]


def test_epochs_override_resets_steps():
    assert (load_tiny_config("train.epochs=3").train.steps, load_tiny_config("train.steps=3").train.steps) == (None, 3)


def test_neck_list_overrides():
    neck = load_tiny_config("model.neck=[FPN,LGFPN]", "model.neck.1.depth=5").model.neck
    assert neck == [{"type": "FPN"}, {"type": "LGFPN", "depth": 5}]
    assert load_tiny_config("model.neck=None").model.neck == []


def test_parse_overrides_value_types():
    options = [
        "a=1e-4",
        "b=true",
        "c=None",
        "d=resnet18.a1_in1k",
        "e=[p3,p4]",
        "f={'x': 1}",
        "g=a=b",
        "h=/a b/c",
    ]
    expected = [1e-4, True, None, "resnet18.a1_in1k", ["p3", "p4"], {"x": 1}, "a=b", "/a b/c"]
    assert list(parse_overrides(options).values()) == expected


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.nekc.type=FPN", "Did you mean 'model.neck'"),
        ("modle.width=8", "Did you mean 'model'"),
        ("model.image.sise=8", "Did you mean 'model.image.size'"),
        ("train.batch_size=0", "train.batch_size cannot be 0"),
        ("model.width.x=1", "Cannot set 'model.width.x'"),
        ("param_scheduler.end=1", "Add an index from 0"),
        ("model.neck", "KEY=VALUE"),
    ],
)
def test_invalid_override_names_cause(option, message):
    with pytest.raises(ZooError, match=message):
        load_tiny_config(option)


def test_dataset_override_keeps_model():
    config = load_tiny_config(dataset="refcoco+", data_root=Path("d"))
    assert (config.dataset.name, config.dataset.root) == ("refcocoplus", str(Path("d").resolve()))
    assert config.model == load_tiny_config().model
    with pytest.raises(ZooError, match="Did you mean 'refcocog'"):
        load_tiny_config(dataset="refcocogg")


def test_user_config_extends_shipped_config():
    Path("custom.py").write_text('extends = "lgfpn_tiny_shapes"\nmodel = dict(width=16, neck=dict(type="FPN"))\n')
    assert load_config("custom.py").model == load_tiny_config("model.width=16", "model.neck.type=FPN").model
    Path("broken.py").write_text("model = dict(\n")
    with pytest.raises(ZooError, match=r"broken\.py: SyntaxError"):
        load_config("broken.py")


@pytest.mark.parametrize("dataset", ["refcoco", "refcocoplus", "refcocog", "referit"])
def test_lgfpn_configs_match_paper(dataset):
    config = load_config(f"lgfpn_r101_{dataset}")
    assert config.dataset.name == dataset
    assert config.model.backbone["model_name"].endswith("in1k")  # not COCO, which contains the test images
    assert (config.train.epochs, config.train.batch_size * config.train.texts_per_image) == (20, 8)


def test_list_shows_every_registered_component(gzoo):
    output = gzoo("list").out
    for registry in REGISTRIES:
        registry.import_from_location()
        built_in = {
            name
            for name, component in registry.module_dict.items()
            if component.__module__.startswith("grounding_zoo.")
        }
        assert set(catalog.list_components()[registry.name]) == built_in
        assert all(name in output for name in built_in)
    assert all(name in output for name in catalog.list_config_files())


@pytest.mark.parametrize("command", ["--help", "list"])
def test_help_and_list_import_no_torch(command):
    process = subprocess.run([sys.executable, "-X", "importtime", "-m", "grounding_zoo", command], capture_output=True)
    assert process.returncode == 0
    assert b"typer" in process.stderr and b"torch" not in process.stderr


def test_plugin_trains_and_its_checkpoint_requires_it(gzoo, shapes, scene):
    manual = (Path(__file__).parents[2] / "docs/components.md").read_text()
    Path("my_neck.py").write_text(manual.split("```python\n")[1].split("```")[0])
    options = ["--data-root", shapes, "--work-dir", "run", "--max-iters", 1, "-o", "model.neck.type=Smooth"]
    try:
        gzoo("train", "lgfpn_tiny_shapes", *options, "--plugin", "my_neck.py")
        assert "Smooth" in gzoo("list", "--plugin", "my_neck.py").out
    finally:
        NECKS.module_dict.pop("Smooth", None)
        sys.modules.pop("my_neck", None)
    message = gzoo.expect_error("predict", "run/last.pth", scene, "--text", "it")
    assert "'Smooth'" in message and "--plugin" in message
    assert "no_such_module" in gzoo.expect_error("list", "--plugin", "no_such_module")
