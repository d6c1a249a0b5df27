"""Checkpoints are written atomically, are self-contained, and contain only data."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from grounding_zoo import Inferencer, ZooError
from grounding_zoo.weights.checkpoint import read_checkpoint, save_checkpoint
from grounding_zoo.weights.state_dict import SkipInit
from tests.helpers import Payload


def save_edited_checkpoint(checkpoint, edit):
    content = torch.load(checkpoint)
    edit(content)
    torch.save(content, "edited.pth")
    return "edited.pth"


def test_checkpoint_loads_with_weights_only(checkpoint):
    content = torch.load(checkpoint, weights_only=True)
    assert content["format_version"] == 1
    assert json.loads(json.dumps(content["config"])) == content["config"]
    assert "circle" in content["assets"]["prompt_encoder"]["vocabulary"]


def test_checkpoint_loads_without_its_dataset_and_text_model(gzoo, shapes, scene, small_bert):
    shutil.copytree(small_bert, "bert")
    shutil.copytree(shapes, "data")
    options = ["model.prompt_encoder.type=HFTextEncoder", "model.prompt_encoder.model_name=bert"]
    gzoo("train", "lgfpn_tiny_shapes", "--data-root", "data", "--work-dir", "run", "--max-iters", 1, "-o", *options)
    before = Inferencer("run/last.pth")(scene, "two red circles").records()
    shutil.rmtree("bert")
    shutil.rmtree("data")
    assert Inferencer("run/last.pth")(scene, "two red circles").records() == before


def test_config_with_weights_matches_checkpoint_predictions(checkpoint, scene):
    with_config = Inferencer("lgfpn_tiny_shapes", weights=checkpoint)
    assert with_config(scene, "the red circle").records() == Inferencer(checkpoint)(scene, "the red circle").records()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.neck.depth": 3}, r"Missing keys \(\d+\): neck.0.depths.2"),
        ({"model.neck.depth": 1}, r"Unexpected keys \(\d+\): neck.0.depths.1"),
        ({"model.head.type": "AnchorHead"}, r"head.conv.weight is \[5, 32, 1, 1\], not \[45, 32, 1, 1\]"),
    ],
)
def test_mismatched_weights_are_rejected(checkpoint, overrides, message):
    with pytest.raises(ZooError, match=message):
        Inferencer(checkpoint, overrides=overrides)


def test_failed_save_preserves_the_previous_checkpoint(checkpoint, monkeypatch):
    shutil.copy(checkpoint, "last.pth")

    def raise_disk_full(content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", raise_disk_full)
    with pytest.raises(ZooError, match="No space left"):
        save_checkpoint(read_checkpoint(checkpoint), Path("last.pth"))
    assert [path.name for path in Path().iterdir()] == ["last.pth"]
    assert Path("last.pth").read_bytes() == checkpoint.read_bytes()


def test_invalid_checkpoint_files_are_rejected_with_the_cause(checkpoint):
    Path("truncated.pth").write_bytes(checkpoint.read_bytes()[:5000])
    Path("page.pth").write_text("<html>Quota exceeded</html>")
    torch.save({"weight": torch.ones(1)}, "bare.pth")
    torch.save([1], "list.pth")
    future_checkpoint = save_edited_checkpoint(checkpoint, lambda content: content.update(format_version=99))
    cases = {"truncated.pth": "truncated", "page.pth": "web page", "bare.pth": "no config", "list.pth": "no weights"}
    for name, message in {**cases, future_checkpoint: "format 99.*Upgrade"}.items():
        with pytest.raises(ZooError, match=message):
            Inferencer(name)


def test_checkpoint_cannot_run_code(checkpoint, tmp_path):
    with pytest.raises(ZooError, match="could run code"):
        Inferencer(
            save_edited_checkpoint(checkpoint, lambda content: content.update(training=Payload(tmp_path / "marker")))
        )
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "neck",
    [
        {"type": "untrusted.Neck"},
        {"type": "untrusted"},
        {"type": "mmdet.untrusted"},
        {"type": "mmdet.FPN", "norm_cfg": {"type": "untrusted.Norm"}},
        {"type": "mmdet.FPN", "act_cfg": {"type": "untrusted"}},
        {"type": "mmdet.FPN", "act_cfg": {"type": "ReLU", "_scope_": "untrusted"}},
        {"type": "mmdet.FPN", "init_cfg": [{"type": "Pretrained", "checkpoint": "marker"}]},
    ],
    ids=str,
)
def test_checkpoint_config_cannot_import_modules(checkpoint, tmp_path, monkeypatch, neck):
    Path("untrusted.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ZooError, match=r"Unknown neck type|not registered|takes no pretrained weights"):
        Inferencer(save_edited_checkpoint(checkpoint, lambda content: content["config"]["model"].update(neck=[neck])))
    assert "untrusted" not in sys.modules and not Path("marker").exists()


def test_assets_cannot_change_a_component_type(checkpoint):
    injected_assets = {"type": "mmdet.ResNet", "depth": 18, "norm_cfg": {"type": "untrusted.Norm"}}
    with pytest.raises(ZooError, match="stores no '"):
        Inferencer(
            save_edited_checkpoint(checkpoint, lambda content: content["assets"].update(backbone=injected_assets))
        )


def test_config_differs_from_training_settings_only_by_override(checkpoint):
    Path("custom.py").write_text('extends = "lgfpn_tiny_shapes"\nmodel = dict(neck=dict(gate_act="sigmoid"))\n')
    with pytest.raises(ZooError, match=r"trained with model\.neck\.0\.gate_act=its default"):
        Inferencer("custom.py", checkpoint)
    Inferencer("custom.py", checkpoint, overrides={"model.neck.gate_act": "sigmoid"})
    assert Inferencer(checkpoint, overrides={"model.image.mean": [1, 2, 3]}).model.normalize.mean.tolist() == [1, 2, 3]


def test_skip_init_skips_normal_but_not_trunc_normal():
    with SkipInit():
        skipped = torch.nn.init.normal_(torch.full((9,), 7.0))
        sampled = torch.nn.init.trunc_normal_(torch.full((9,), 7.0))
    assert skipped.eq(7).all() and sampled.abs().max() <= 2
