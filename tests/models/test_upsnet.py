"""Tests of UPSNet's options, training, evaluation and prediction."""

import json
import sys

import numpy as np
import pytest
import torch
from pycocotools import mask as coco

from grounding_zoo import Inferencer, ZooError, build_model
from grounding_zoo.configuration.loader import ConfigOverrides, load_config
from grounding_zoo.engine.trainer import train
from grounding_zoo.models import Targets
from grounding_zoo.models.layers.kronecker import KroneckerConv2d
from grounding_zoo.structures.inputs import Inputs
from tests.helpers import REPOSITORY, build_tiny_model, make_random_image, read_json, run_processes, run_train_step

sys.path.append(str(REPOSITORY / "projects/upsnet"))
import plain_form

TINY_CONFIG = "upsnet_tiny_shapes"


@pytest.fixture(scope="module")
def trained_checkpoint(shapes, tmp_path_factory):
    config = load_config(
        TINY_CONFIG, ConfigOverrides({"train.steps": 12, "model.head.threshold": 0.1}, data_root=shapes)
    )
    return train(config, tmp_path_factory.mktemp("upsnet"), device="cpu").work_dir / "last.pth"


@pytest.mark.parametrize(
    "options",
    [
        ["model.neck.bottom_up=True", "model.head.kronecker=True", "model.head.roi_weight=0.1"],
        ["model.neck={'type':'BottomUpFPN','down':'pool','laterals':'shared','combine':'concat','norm':True}"],
        ["model.neck.global_context=True", "model.head.box_convention=upsnet", "model.head.keep_fraction=1"],
        ["model.neck.type=Average", "model.head.panoptic_weight=0", "model.head.semantic_layers=3"],
        ["model.neck={'type':'LGFPN','language_gate':False}", "model.backbone.output_stride=8"],
        ["model.image.max_size=150", "model.image.pad_to=32", "train.augment=[ScaleJitter,Flip,Crop]"],
        ["train.precision=bf16", "train.augment=[RotatedCrop]", "model.neck=None"],
    ],
    ids=" ".join,
)
def test_upsnet_variants_train_every_parameter(gzoo, shapes, options):
    gzoo("train", TINY_CONFIG, "--data-root", shapes, "--work-dir", "run", "--max-iters", 1, "-o", *options)
    stored = torch.load("run/last.pth")
    parameters = [key for key in stored["state_dict"] if key.endswith(("weight", "bias"))]
    assert len(stored["training"]["optimizer"]["moments"][0]) == len(parameters)
    assert {"pq", "mask_ap", "miou"} <= read_json("run/metrics.json").keys()


@pytest.mark.parametrize("name", ["coco", "cityscapes"])
def test_upsnet_takes_classes_from_cityscapes_data(gzoo, shapes, name):
    options = ["--dataset", "cityscapes", "--data-root", shapes, "-o", f"model.classes={name}"]
    gzoo("train", TINY_CONFIG, "--work-dir", "run", "--max-iters", 1, *options)
    classes = torch.load("run/last.pth")["config"]["model"]["classes"]
    assert len(classes) == 19 and classes[11] == [24, "person", True]
    message = gzoo.expect_error("test", "run", "--dataset", "shapes_panoptic", "--data-root", shapes)
    assert "Only the data has: circle (thing)" in message


def test_upsnet_trains_on_batch_without_things():
    model = build_model(TINY_CONFIG, {"model.head.roi_weight": 0.1})
    inputs = Inputs.join(
        [Inputs.of(make_random_image(*size), model.canvas.place(size)) for size in ((90, 120), (5, 400))]
    )
    empty = torch.zeros(0, 128, 128, dtype=torch.bool)
    targets = Targets(torch.zeros(0, 4), torch.zeros(0), empty, [0, 0], [], torch.zeros(2, 128, 128, dtype=torch.uint8))
    loss = sum(model.loss(inputs, targets).values())
    loss.backward()
    assert loss.isfinite() and all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    "neck",
    [
        {"type": "BottomUpFPN"},
        {"type": "FPN", "conv_cfg": {"type": "KroneckerConv2d", "r1": 2, "r2": 2}},
        {"type": "mmdet.PAFPN", "conv_cfg": {"type": "KroneckerConv2d", "r1": 3, "r2": 2}},
    ],
    ids=str,
)
def test_upsnet_necks_work_in_referring_model(gzoo, shapes, scene, neck):
    model = build_tiny_model({"model.neck": neck})
    assert {name for name, _ in model.named_parameters() if name.startswith("neck")} <= run_train_step(model)
    assert any(isinstance(module, KroneckerConv2d) for module in model.modules()) == ("conv_cfg" in neck)
    gzoo(
        "train",
        "lgfpn_tiny_shapes",
        "--data-root",
        shapes,
        "--work-dir",
        "run",
        "--max-iters",
        1,
        "-o",
        f"model.neck={neck}",
    )
    assert len(Inferencer("run")(scene, "the circle")) == 1


def test_upsnet_checkpoint_supports_all_fusion_rules(trained_checkpoint, scene):
    id_maps = [
        Inferencer(trained_checkpoint, overrides={"model.head.fusion": rule})(scene).panoptic.ids.tobytes()
        for rule in ("upsnet", "heuristic", "sigmoid")
    ]
    assert len(set(id_maps)) == 3


def test_upsnet_prediction_matches_reference_implementation(trained_checkpoint, scene):
    optimized, reference = Inferencer(trained_checkpoint), Inferencer(TINY_CONFIG, trained_checkpoint)
    plain_form.make_plain(reference.model.head)
    actual, expected = (inferencer(scene, threshold=0.1).panoptic for inferencer in (optimized, reference))
    assert len(actual.segments) > 1 and (actual.ids != expected.ids).sum() <= 2


def test_upsnet_metrics_are_batch_invariant(gzoo, trained_checkpoint):
    for size in (1, 3):
        gzoo("test", trained_checkpoint, "--json", f"{size}.json", "-o", f"test.batch_size={size}")
    assert read_json("1.json") == pytest.approx(read_json("3.json"), abs=0.02)


def test_upsnet_predict_writes_segments_and_visualization(gzoo, trained_checkpoint, scene, tmp_path):
    make_random_image(3, 200).save("thin.png")
    gzoo("predict", trained_checkpoint, scene, "thin.png", "--json", "predictions.json", "--out-dir", "out")
    records = [
        record for record in json.loads((tmp_path / "predictions.json").read_text()) if record["image"] == str(scene)
    ]
    masks = [coco.decode(record["mask"]) for record in records]
    assert records and np.sum(masks, 0).max() == 1 and len(list((tmp_path / "out").iterdir())) == 2
    for record in records:
        x, y, width, height = coco.toBbox(record["mask"])
        assert record["box"] == [x, y, x + width, y + height]
        assert ("score" in record) == (record["label"] in ("circle", "square", "triangle"))
    assert not any(segment.score for segment in Inferencer(trained_checkpoint)(scene, threshold=1))
    assert "neither a text" in gzoo.expect_error("predict", trained_checkpoint, scene, "--text", "a circle")


def test_upsnet_resumed_run_matches_uninterrupted_run(gzoo, shapes):
    for name, steps in (("uninterrupted", 3), ("resumed", 1), ("resumed", 3)):
        gzoo("train", TINY_CONFIG, "--data-root", shapes, "--work-dir", name, "--max-iters", steps, "--resume")
    expected, actual = (torch.load(f"{name}/last.pth")["state_dict"] for name in ("uninterrupted", "resumed"))
    torch.testing.assert_close(expected, actual, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (TINY_CONFIG, {"model.neck.type": "LGFPN"}, "LGFPN is guided by a prompt"),
        ("lgfpn_tiny_shapes", {"model.head.type": "UPSNetHead"}, "takes no prompt, so WordEncoder"),
        (TINY_CONFIG, {"model.head.kronecker": True, "model.head.kronecker_branch.r2": 5}, "1 <= r2 <= r1"),
        (TINY_CONFIG, {"model.neck.conv_cfg.type": "KroneckerConv"}, "Did you mean 'KroneckerConv2d'"),
    ],
)
def test_build_model_rejects_invalid_upsnet_configs(config, overrides, message):
    with pytest.raises(ZooError, match=message):
        build_model(config, overrides)


def test_train_rejects_dataset_of_another_task(gzoo, shapes):
    assert "needs panoptic data" in gzoo.expect_error(
        "train", TINY_CONFIG, "--dataset", "shapes", "--data-root", shapes
    )
    assert "needs a prompt" in gzoo.expect_error(
        "train", "nice_tiny_shapes", "--dataset", "cityscapes", "--data-root", shapes
    )


@pytest.mark.slow
def test_upsnet_distributed_metrics_match_single_process(gzoo, shapes):
    run_processes(TINY_CONFIG, "--data-root", str(shapes), "--work-dir", "run", "--max-iters", "3")
    gzoo("test", "run", "--split", "val", "--json", "single_process.json")
    assert read_json("single_process.json") == pytest.approx(read_json("run/metrics.json"), abs=0.02)
