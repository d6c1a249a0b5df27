"""Untrusted files run no code, produce errors that identify them, and cause no writes outside the output path."""

import json
import pickle
import shutil
import threading
from contextlib import suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from grounding_zoo import ZooError, build_model
from grounding_zoo.io.images import read_image
from grounding_zoo.io.serialization import read_torch, read_weights
from tests.helpers import Payload, read_json

TINY_CONFIG = "lgfpn_tiny_shapes"


def make_mmdet_backbone_config(checkpoint):
    return dict(type="mmdet.ResNet", depth=18, init_cfg=dict(type="Pretrained", checkpoint=checkpoint))


OVERRIDES_BY_LOADER = {
    "--weights": lambda name: {"train.weights": name},
    "timm": lambda name: {"model.backbone.pretrained": name},
    "mmdet": lambda name: {"model.backbone": make_mmdet_backbone_config(name)},
}


def save_pickle(content, name):
    Path(name).write_bytes(pickle.dumps(content, protocol=2))


WRITERS = {
    "zip.pth": torch.save,
    "old.pth": partial(torch.save, _use_new_zipfile_serialization=False),
    "pickle.pkl": save_pickle,
}


@pytest.fixture(autouse=True)
def assert_no_payload_ran(tmp_path, monkeypatch):
    """Check that no payload ran, even with the variable that OpenMMLab's users set to load old checkpoints."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    yield
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("loader", OVERRIDES_BY_LOADER)
@pytest.mark.parametrize(("name", "write"), [*WRITERS.items(), ("pickle.pth", save_pickle)])
def test_weights_file_cannot_run_code(loader, name, write, tmp_path):
    write({"state_dict": Payload(tmp_path / "marker")}, name)
    with pytest.raises(ZooError, match="could run code"):
        build_model(TINY_CONFIG, OVERRIDES_BY_LOADER[loader](name))


class ObjectArrayPayload:
    def __reduce__(self):
        return np.ndarray, ((1,), np.dtype(object), bytes(8))  # null, which NumPy reads as None


@pytest.mark.parametrize("name", WRITERS)
def test_read_weights_accepts_numeric_and_text_arrays_and_rejects_object_arrays(name):
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    content = {"c": grid, "f": grid.T, "big": grid.astype(">i4"), "text": np.array(["añb"]), "one": np.int64(3)}
    WRITERS[name](content, name)
    np.testing.assert_equal(read_weights(Path(name)), content)
    for object_array in (ObjectArrayPayload(), np.zeros(1, dtype=[("field", object)])):
        WRITERS[name]({"state_dict": object_array}, name)
        with pytest.raises(ZooError, match="could run code"):
            read_weights(Path(name))


def save_legacy_format(content):
    WRITERS["old.pth"](content, "old.pth")
    return Path("old.pth")


def test_read_torch_reads_the_legacy_format():
    grid = torch.arange(24.0).view(4, 6)
    dtypes = ["bool", "uint8", "int8", "int16", "int32", "int64", "bfloat16", "float16", "float64"]
    content = {
        "state_dict": torch.nn.BatchNorm2d(3).state_dict(),
        "views": [grid, grid.T, grid[1:3, 2::2], grid[:0], torch.empty(0, 3), torch.nn.Parameter(grid + 1)],
        "types": {name: grid.to(getattr(torch, name)) for name in dtypes},
        "best": np.float64(0.5),
        "epoch": 7,
    }
    torch.testing.assert_close(read_torch(save_legacy_format(content)), content, atol=0, rtol=0)


@pytest.mark.parametrize("loader", OVERRIDES_BY_LOADER)
def test_legacy_and_zip_formats_load_the_same_weights(loader):
    import timm

    source = {"--weights": build_model(TINY_CONFIG), "timm": timm.create_model("test_resnet")}.get(loader)
    weights = (source or timm.create_model("resnet18")).state_dict()
    torch.save(weights, "new.pth")
    old, new = (
        build_model(TINY_CONFIG, OVERRIDES_BY_LOADER[loader](name))
        for name in (str(save_legacy_format(weights)), "new.pth")
    )
    torch.testing.assert_close(old.backbone.state_dict(), new.backbone.state_dict(), atol=0, rtol=0)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_truncated_or_corrupt_legacy_file_raises_only_zoo_error(data):
    path = save_legacy_format({"a": torch.arange(6.0).view(2, 3), "b": torch.ones(2, dtype=torch.long)})
    valid_content = path.read_bytes()
    offset = data.draw(st.integers(1, len(valid_content) - 1))
    path.write_bytes(valid_content[:offset])
    with pytest.raises(ZooError, match=r"truncated|could run code"):
        read_torch(path)
    path.write_bytes(
        valid_content[:offset] + data.draw(st.binary(min_size=1, max_size=1)) + valid_content[offset + 1 :]
    )
    with suppress(ZooError):
        read_torch(path)


def test_legacy_file_cannot_allocate_more_than_its_size():
    path = save_legacy_format(torch.zeros(70_000))
    path.write_bytes(path.read_bytes().replace((70_000).to_bytes(4, "little"), (2**31 - 1).to_bytes(4, "little")))
    with pytest.raises(ZooError, match="truncated"):
        read_torch(path)


def test_downloaded_backbone_loads_without_running_code(tmp_path, monkeypatch):
    import timm

    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    torch.save({"state_dict": Payload(tmp_path / "marker")}, "bad.pth")
    torch.save(published := timm.create_model("resnet18").state_dict(), "good.pth")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, message in {"bad": "could run code", "missing": r"404.*\n.*init_cfg.checkpoint=FILE"}.items():
            with pytest.raises(ZooError, match=message):
                build_model(TINY_CONFIG, OVERRIDES_BY_LOADER["mmdet"](f"{url}/{name}.pth"))
        model = build_model(TINY_CONFIG, OVERRIDES_BY_LOADER["mmdet"](f"{url}/good.pth"))
        server.shutdown()
    assert model.backbone.body.conv1.weight.equal(published["conv1.weight"])


def test_text_model_directory_cannot_run_code(small_bert, tmp_path):
    directory = Path(shutil.copytree(small_bert, "bert"))
    (directory / "untrusted.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    classes = {"auto_map": {"AutoConfig": "untrusted.Config", "AutoModel": "untrusted.Model"}}
    (directory / "config.json").write_text(json.dumps(read_json(directory / "config.json") | classes))
    (directory / "model.safetensors").unlink()
    torch.save({"weight": Payload(tmp_path / "marker")}, directory / "pytorch_model.bin")
    with pytest.raises(ZooError, match="Cannot load the text model"):
        build_model(TINY_CONFIG, {"model.prompt_encoder": {"type": "HFTextEncoder", "model_name": "bert"}})


def test_yaml_config_cannot_run_code(gzoo, tmp_path):
    Path("shared.yaml").write_text(f"extends: {TINY_CONFIG}\nseed: !!python/object/apply:open ['{tmp_path}/marker', w]")
    assert "Cannot read the config" in gzoo.expect_error("info", "shared.yaml")


def test_read_image_rejects_postscript_with_a_jpeg_suffix():
    Path("photo.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\nshowpage\n")
    with pytest.raises(ZooError, match="is PostScript"):
        read_image(Path("photo.jpg"))


@pytest.mark.parametrize("loader", ["--weights", "timm"])
@pytest.mark.parametrize("suffix", [".pth", ".pkl", ".safetensors"])
def test_failed_download_error_identifies_the_content(loader, suffix, checkpoint):
    valid_content = {
        ".pth": checkpoint.read_bytes(),
        ".pkl": pickle.dumps([0.5] * 999),
        ".safetensors": save({"a": torch.ones(99)}),
    }
    files = {
        "truncated": valid_content[suffix][: len(valid_content[suffix]) // 2],
        "a web page": b"\n<!DOCTYPE html><title>Google Drive - Quota exceeded</title>",
        "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
        "is empty": b"",
    }
    for message, content in files.items():
        Path(f"weights{suffix}").write_bytes(content)
        with pytest.raises(ZooError, match=message):
            build_model(TINY_CONFIG, OVERRIDES_BY_LOADER[loader](f"weights{suffix}"))


def test_annotation_file_names_cannot_escape_the_output_directory(gzoo, checkpoint_factory, shapes, tmp_path):
    root = Path(shutil.copytree(shapes, "deep/data"))
    content = read_json(path := root / "annotations/panoptic_val2017.json")
    for index, (image, annotation) in enumerate(zip(content["images"], content["annotations"][:2], strict=False)):
        directory = root / f"directory{index}"
        directory.mkdir()
        shutil.copy(path.with_suffix("") / annotation["file_name"], directory / "same.png")
        annotation["file_name"] = f"../../directory{index}/same.png"
        image["id"] = annotation["image_id"] = f"/../../../{index}"
    path.write_text(json.dumps(content))
    model = checkpoint_factory("upsnet")
    modification_times = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.*")}
    gzoo("test", model, "--data-root", root, "--split", "val", "--results", "out/results.json")
    gzoo("data", "check", "upsnet_tiny_shapes", "--data-root", root, "--out-dir", "out/check")
    assert {
        file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.*") if "out" not in file.parts
    } == modification_times
    assert len(list(Path("out/results").iterdir())) == len(content["images"])
    assert "dataset.test cannot be" in gzoo.expect_error("test", model, "--split", "../val")
