"""Panoptic readers and result files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from grounding_zoo import ZooError
from grounding_zoo.data.readers import Cityscapes, COCOPanoptic
from grounding_zoo.evaluation import PanopticQuality
from grounding_zoo.evaluation.panoptic import match_segments
from tests.helpers import read_json

CONFIG = "upsnet_tiny_shapes"


def test_coco_panoptic_uses_instances_file_only_if_it_covers_split(fixture_directory):
    reader = COCOPanoptic(fixture_directory / "data/coco")
    assert all(sample.segmentation.listed is not None for sample in reader.read("train"))
    sample = reader.read("val")[0]
    stored = json.loads(reader.files["val"].read_text())["annotations"]
    stored = next(entry for entry in stored if entry["image_id"] == sample.segmentation.image_id)["segments_info"]
    boxes = sorted([x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in sample.segmentation.decode(sample.size).boxes())
    assert sample.segmentation.listed is None and boxes == sorted(segment["bbox"] for segment in stored)


def test_cityscapes_decodes_instance_ids(tmp_path):
    """Unlabeled, road, two cars, a crowd of cars, a caravan, which is not evaluated, and the ego vehicle."""
    for prefix, suffix in (("gtFine", "gtFine_instanceIds"), ("leftImg8bit", "leftImg8bit")):
        directory = tmp_path / f"{prefix}_trainvaltest/{prefix}/val/ulm"
        directory.mkdir(parents=True)
        Image.fromarray(np.array([[0, 7, 26000, 26001, 26, 29000, 1]], np.uint16)).save(
            directory / f"ulm_000001_000019_{suffix}.png"
        )
    (sample,) = Cityscapes(tmp_path).read("val")
    ground_truth = sample.segmentation.decode((1, 7))
    assert sample.image.is_file() and sample.segmentation.image_id == "ulm_000001_000019"
    kinds = [None, *((segment.category.name, segment.is_crowd) for segment in ground_truth.segments)]
    assert [kinds[id] for id in ground_truth.ids[0]] == [
        None, ("road", False), ("car", False), ("car", False), ("car", True), None, None,
    ]  # fmt: skip
    assert len(set(ground_truth.ids[0, 2:5])) == 3


def test_coco_and_cityscapes_readers_decode_equal_segments(shapes):
    for a, b in zip(COCOPanoptic(shapes).read("val"), Cityscapes(shapes).read("val"), strict=True):
        first, second = (sample.segmentation.decode(a.size) for sample in (a, b))
        assert sorted(first.boxes()) == sorted(second.boxes())


@pytest.fixture
def custom_dataset(shapes, tmp_path):
    """A copy of the validation split, and a function that stores changes to its JSON."""
    for name in ("val2017", "annotations/panoptic_val2017"):
        shutil.copytree(shapes / name, tmp_path / "custom" / name)
    content = read_json(shapes / "annotations/panoptic_val2017.json")
    return content, lambda: (tmp_path / "custom/annotations/panoptic_val2017.json").write_text(json.dumps(content))


@pytest.mark.slow
def test_metrics_are_invariant_to_category_ids_and_results_keep_them(gzoo, shapes, custom_dataset):
    gzoo(
        "train", CONFIG, "--data-root", shapes, "--work-dir", "run", "-o", "train.steps=40", "model.head.threshold=0.1"
    )
    content, save_annotations = custom_dataset
    content["categories"] = [
        category | {"id": str(900 - 7 * category["id"])} for category in reversed(content["categories"])
    ]
    for segment in (segment for image in content["annotations"] for segment in image["segments_info"]):
        segment["category_id"] = 900 - 7 * segment["category_id"]
    save_annotations()
    for _ in range(2):
        gzoo(
            "test",
            "run",
            "--data-root",
            "custom",
            "--split",
            "val",
            "--json",
            "scores.json",
            "--results",
            "out/annotations/panoptic_val2017.json",
        )
    metrics = read_json("scores.json")
    assert metrics == pytest.approx(read_json("run/metrics.json"), abs=0.02) and metrics["pq"] > 0

    gt_samples, results = (COCOPanoptic(Path(root)).read("val") for root in ("custom", "out"))
    pairs = [
        (a.segmentation.decode(a.size), b.segmentation.decode(b.size)) for a, b in zip(gt_samples, results, strict=True)
    ]
    rows = [stats for pair in pairs for stats in match_segments(*pair)]
    assert PanopticQuality().summarize(rows)["pq"] == pytest.approx(metrics["pq"])
    assert all(segment.category.id > 800 for _, predicted in pairs for segment in predicted.segments)
    assert "no earlier results" in gzoo.expect_error(
        "test", "run", "--results", "custom/annotations/panoptic_val2017.json"
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data["annotations"][0]["segments_info"].pop(), "the JSON file does not list"),
        (lambda data: data["annotations"][0]["segments_info"].append({"id": 99, "category_id": 1}), "lacks segments"),
        (lambda data: data["annotations"][0]["segments_info"][0].update(category_id=77), "the category 77"),
        (lambda data: data["annotations"].pop(), "no entry in 'annotations'"),
        (lambda data: data["categories"][0].update(name="sky"), "more than one of its categories has 'sky'"),
        (lambda data: data["categories"][0].pop("isthing"), "'isthing' is missing"),
    ],
)
def test_data_check_reports_corrupt_annotations(gzoo, custom_dataset, corrupt, message):
    content, save_annotations = custom_dataset
    corrupt(content)
    save_annotations()
    assert message in gzoo.expect_error("data", "check", CONFIG, "--data-root", "custom")


def test_cityscapes_rejects_8_bit_instance_map(tmp_path):
    directory = tmp_path / "gtFine/val/ulm"
    directory.mkdir(parents=True)
    Image.new("L", (2, 2), 26).save(directory / "ulm_0_gtFine_instanceIds.png")
    with pytest.raises(ZooError, match="8 bits"):
        Cityscapes(tmp_path).read("val")[0].segmentation.decode((2, 2))
