"""Weights load with any metadata and any pickle protocol, and no code in the metadata runs."""

import argparse
import datetime
import enum
import os
import pickle
import sys
import typing
import uuid
from collections import Counter, defaultdict, deque
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from mmengine import Config, ConfigDict
from mmengine.logging import MessageHub

from grounding_zoo import ZooError
from grounding_zoo.io.serialization import read_pickle, read_torch, read_weights
from grounding_zoo.weights.checkpoint import read_checkpoint

STATE = {"conv.weight": torch.arange(6.0).view(2, 3)}


class Phase(enum.Enum):
    FIT = "fit"


class AttributeDict(dict):
    """Pickled as yacs' CfgNode, EasyDict and Lightning's AttributeDict are: items and instance state."""

    def __init__(self, **items):
        super().__init__(items)
        self.__dict__.update(items)


class DictConfig:
    """Pickled as OmegaConf's containers are: references to types, and a cycle through the parent."""

    def __init__(self):
        self.metadata = {"ref_type": typing.Any, "object_type": dict, "key_type": list[int], "cache": defaultdict(dict)}
        self.parent = self


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def write_marker():
    Path("marker").touch()


def create_metadata():
    message_hub = MessageHub("deserialization")
    message_hub.update_scalar("train/loss", 1.0)
    return {
        "message_hub": message_hub.state_dict(),
        "configs": [Config({"a": {"b": 1}}), ConfigDict(a={"b": 1}), AttributeDict(lr=0.1), DictConfig(), Phase.FIT],
        "containers": [defaultdict(list, a=[1]), {1}, frozenset({2}), deque([3], 5), Counter("ab"), range(3), b""],
        "values": [datetime.datetime.now(datetime.UTC), datetime.timedelta(1), uuid.UUID(int=1), 1j, bytearray(b"a")],
        "numpy": [np.float32(0.5), np.bool_(True), np.zeros(0), np.random.RandomState(0), np.random.default_rng(0)],
        "torch": [torch.device("cuda:3"), torch.float16, torch.Size([2]), torch.nn.ReLU(), torch.eye(2).to_sparse()],
        "factory": partial(torch.optim.SGD, lr=0.1),
        "callback": Call(write_marker),
    }


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_weights_load_with_training_metadata(protocol, is_zip):
    arguments = argparse.Namespace(output_dir=Path("/x"), data=PureWindowsPath("C:/data"))
    content = {"model": STATE, "args": arguments, **create_metadata()}
    torch.save(content, "file.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(read_checkpoint(Path("file.pth")).state_dict, STATE)
    loaded = read_weights(Path("file.pth"))["args"]
    assert (type(loaded.output_dir), str(loaded.output_dir)) == (PurePosixPath, "/x")
    assert loaded.data == PureWindowsPath("C:/data")
    assert not Path("marker").exists()


@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
def test_paths_of_every_python_version_become_pure_paths(module):
    Path("path.pkl").write_bytes(f"c{module}\nWindowsPath\n(VC:/\nVruns\ntR.".encode())
    assert read_pickle(Path("path.pkl")) == PureWindowsPath("C:/runs")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    numpy_strategies.arrays(st.sampled_from(["?", "u1", ">i4", "f2", "f8", "c8", "U3"]), (2, 3, 4)),
    st.permutations([0, 1, 2]),
    st.integers(2, 5),
)
def test_numpy_arrays_load_under_every_protocol(values, axes, protocol):
    expected = [values.transpose(axes), values[::2, 1:], values[:0]]
    Path("arrays.pkl").write_bytes(pickle.dumps(expected, protocol))
    np.testing.assert_equal(read_pickle(Path("arrays.pkl")), expected)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_keep_their_values_dtypes_and_strides(protocol):
    grid = torch.arange(24.0).view(4, 6)
    annotated = grid + 1
    annotated.note = "an attribute"
    dtypes = [torch.bool, torch.int8, torch.uint16, torch.bfloat16, torch.float64, torch.complex64]
    expected = [grid, grid.T, grid[1:3, 2::2], torch.empty(0, 3), torch.tensor(7), torch.nn.Parameter(grid), annotated]
    expected += [grid.to(dtype) for dtype in dtypes]
    torch.save({"tensors": expected}, "file.pth", pickle_protocol=protocol)
    torch.testing.assert_close(read_weights(Path("file.pth"))["tensors"], expected, atol=0, rtol=0, check_stride=True)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("payload", [Call(os.mkdir, "marker"), Call(eval, "open('marker', 'w')"), np.array([None])])
def test_system_calls_and_object_arrays_are_rejected(protocol, payload):
    torch.save({"model": STATE, "extra": payload}, "file.pth", pickle_protocol=protocol)
    with pytest.raises(ZooError, match="could run code"):
        read_weights(Path("file.pth"))
    assert not Path("marker").exists()


def test_skipped_class_is_never_imported(tmp_path, monkeypatch):
    Path("untrusted.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    Path("file.pkl").write_bytes(b"(dVconfig\ncuntrusted\nConfig\n(tRs.")
    assert read_weights(Path("file.pkl"))["config"].global_name == "untrusted.Config"
    assert "untrusted" not in sys.modules and not Path("marker").exists()


def test_read_torch_rejects_unknown_classes_by_default():
    torch.save([Phase.FIT], "file.pth")
    with pytest.raises(ZooError, match="Phase, which could run code"):
        read_torch(Path("file.pth"))


@pytest.mark.parametrize(
    "content",
    [
        {"model": STATE, "model_ema": None, "epoch": 3},
        {"state_dict": {"module._orig_mod.conv.weight": STATE["conv.weight"]}},
        {"model": {"state_dict": STATE}},
        {"network_weights": STATE, "loss": torch.ones(())},
        {"model": {"conv.weight": STATE["conv.weight"].numpy()}},
        STATE | {"epoch": 3},
    ],
)
def test_read_checkpoint_finds_a_nested_state_dict(content):
    torch.save(content, "file.pth")
    torch.testing.assert_close(read_checkpoint(Path("file.pth")).state_dict, STATE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"student": STATE, "teacher": STATE}, "several state dicts, under the keys student, teacher"),
        (torch.nn.Linear(1, 1), r"pickled torch.nn.modules.linear.Linear.*state_dict\(\)"),
    ],
)
def test_file_without_one_state_dict_names_the_cause(content, message):
    torch.save(content, "file.pth")
    with pytest.raises(ZooError, match=message):
        read_checkpoint(Path("file.pth"))
