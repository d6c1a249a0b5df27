"""A component that violates its registry's contract gets one message with the expected signature."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import pytest
from torch import nn

from grounding_zoo import ZooError
from grounding_zoo import registry as registries
from grounding_zoo.contracts import check_component
from grounding_zoo.data.readers import Reader
from grounding_zoo.data.readers.classes import ClassReader
from grounding_zoo.data.readers.panoptic import PanopticReader
from grounding_zoo.evaluation import Metric
from grounding_zoo.models import Backbone, Head, PromptEncoder, Stage
from grounding_zoo.models.stages import ImagePromptEncoder
from grounding_zoo.models.wrapper import TrainingWrapper

if TYPE_CHECKING:
    from decimal import Decimal


def accept_anything(self, *args):
    return None


def initialize_module(self, injected):
    nn.Module.__init__(self)


READER_METHODS = dict.fromkeys(["layout", "splits", "read"], accept_anything)
ENCODER_METHODS = {"__init__": initialize_module, "forward": accept_anything}


@pytest.fixture
def build_plugin(monkeypatch):
    def build_component(registry_name, component, **arguments):
        registry = getattr(registries, registry_name)
        monkeypatch.setitem(registry.module_dict, "Plugin", component)
        injected_count = {"WRAPPERS": 2, "METRICS": 0, "CAPTIONS": 0, "TRANSFORMS": 0}.get(registry_name, 1)
        return registries.build(registry, {"type": "Plugin", **arguments}, *[Path()] * injected_count)

    return build_component


@pytest.mark.parametrize(
    "registry_name", ["BACKBONES", "PROMPT_ENCODERS", "FUSIONS", "NECKS", "HEADS", "WRAPPERS", "READERS", "METRICS"]
)
def test_wrong_base_class_is_rejected(build_plugin, registry_name):
    with pytest.raises(ZooError, match=r"Plugin must be a subclass of grounding_zoo\..* inherits from Module"):
        build_plugin(registry_name, type("Plugin", (nn.Module,), {}))


@pytest.mark.parametrize(
    ("registry_name", "base", "members", "expected"),
    [
        ("BACKBONES", Backbone, {}, "must implement forward(self, images)"),
        ("BACKBONES", Backbone, ENCODER_METHODS, "must set self.levels"),
        ("PROMPT_ENCODERS", PromptEncoder, ENCODER_METHODS, "must set self.channels"),
        ("PROMPT_ENCODERS", ImagePromptEncoder, {}, "must implement encode(self, maps, labels)"),
        ("NECKS", Stage, {"__init__": lambda self: None}, "constructor __init__(self, inputs, ...), but it takes ()"),
        ("NECKS", Stage, {"__init__": lambda self, inputs: Stage.__init__(self)}, "__init__(self, inputs, ...)"),
        ("NECKS", Stage, {"__init__": lambda self, inputs: None}, "must call super().__init__(inputs)"),
        ("NECKS", Stage, {"__init__": lambda self, inputs, channels: None}, "needs the argument 'channels'"),
        ("NECKS", Stage, {"forward": lambda self, x: x}, "(self, pyramid, prompt), but it has forward(self, x)"),
        ("FUSIONS", Stage, {"prepare": lambda self, pyramid, prompt: None}, "must implement prepare(self, pyramid),"),
        ("HEADS", Head, {"loss": accept_anything}, "must implement predict(self, pyramid, prompt)"),
        ("WRAPPERS", TrainingWrapper, {}, "must implement loss(self, inputs, targets)"),
        ("WRAPPERS", TrainingWrapper, {"loss": accept_anything}, "constructor __init__(self, model, build_copy, ...)"),
        ("READERS", Reader, {**READER_METHODS, "splits": ["train"]}, "splits(self), but its splits is a list"),
        ("READERS", Reader, {**READER_METHODS, "read": lambda self: []}, "must implement read(self, split)"),
        ("READERS", ClassReader, READER_METHODS, "must implement held_out(self, fold, split)"),
        ("READERS", PanopticReader, READER_METHODS, "must implement categories(self, split)"),
        ("METRICS", Metric, {"measure": accept_anything}, "must implement summarize(self, rows)"),
        ("TRANSFORMS", object, {"__call__": lambda self, view: view}, "must implement __call__(self, view, rng)"),
        ("CAPTIONS", object, {}, "must implement __call__(self, caption)"),
    ],
)
def test_invalid_member_is_rejected(build_plugin, registry_name, base, members, expected):
    with pytest.raises(ZooError, match=re.escape(expected)):
        build_plugin(registry_name, type("Plugin", (base,), members))


def test_registered_function_is_used_as_factory(build_plugin):
    assert build_plugin("CAPTIONS", lambda suffix: lambda caption: caption + suffix, suffix="!")("a") == "a!"
    with pytest.raises(ZooError, match=re.escape("expected a class with __call__(self, view, rng)")):
        build_plugin("TRANSFORMS", lambda view, rng: view)


def test_compatible_signatures_are_accepted(build_plugin):
    class Plugin(Metric):
        def __init__(self, scale: Decimal = 1):
            self.scale = scale
            self.measure = lambda sample, prediction: []

        @staticmethod
        def summarize(renamed: Decimal, optional=None):
            return {}

    assert build_plugin("METRICS", Plugin, scale=2).scale == 2


@pytest.mark.parametrize("registry", registries.REGISTRIES, ids=lambda registry: registry.name)
def test_built_in_components_satisfy_their_contracts(registry):
    registry.import_from_location()
    for name, component in registry.module_dict.items():
        assert registries.resolve_component(registry, {"type": name})[0] is component


def test_layer_contract():
    registries.register_layers()
    for name in ("KroneckerConv2d", "DeformableConv2d", "Conv2d"):
        check_component(registries.LAYER_CONTRACT, registries.LAYERS.module_dict[name], name)
    with pytest.raises(ZooError, match=re.escape("must be a subclass of torch.nn.Conv2d")):
        check_component(registries.LAYER_CONTRACT, nn.Linear, "Linear")
