"""The log of skipped records, label warnings and ``dataset.exclude``."""

from pathlib import Path

import pytest
import torch

from grounding_zoo import ZooError
from grounding_zoo.evaluation.task_ap import TaskAP
from grounding_zoo.structures.canvas import Canvas
from grounding_zoo.structures.predictions import Prediction
from tests.data import annotation_files as files

CHECK_JSONL = ("data", "check", "lgfpn_tiny_shapes", "--dataset", "jsonl")


def test_coco_annotations_without_usable_mask_are_counted(gzoo, capsys):
    crowd = {"iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [4000, 4000]}, "id": None}
    covered = {"image_id": 0, "category_id": 2}
    annotations = [covered, {"image_id": 0}, {"segmentation": [[10, 20, 95, 60]]}, {"segmentation": []}, crowd, crowd]
    files.write_json("annotations/instances_val2017.json", files.make_coco(annotations, ["tile", "panel"]))
    for name in ("0.jpg", "2.jpg"):
        files.write_image(f"val2017/{name}")
    assert [sample.image.name for sample in files.make_source("COCO20i").read_and_validate("val")] == ["0.jpg", "2.jpg"]
    printed = capsys.readouterr().err
    checked = gzoo(
        "data", "check", "cyctr_tiny_shapes", "--dataset", "coco20i", "--data-root", ".", "-o", "dataset.fold=0"
    )
    for expected in (
        "val: left out 1 annotations with no polygon or RLE: annotation 3",
        "val: left out 2 annotations with iscrowd=1",
        "val: left out 1 annotations whose mask is empty or covered by later ones: panel in 0.jpg",
        "val: left out 3 images with no usable annotation: 3.jpg, 4.jpg, 5.jpg",
    ):
        assert expected in printed
        assert expected in checked.out


def test_split_of_only_crowds_names_the_cause():
    files.write_json("annotations/instances_val2017.json", files.make_coco([{"iscrowd": 1}] * 4))
    with pytest.raises(ZooError, match=r"is empty\.\n.*4 annotations with iscrowd=1"):
        files.make_source("COCO20i").read("val")


def test_text_with_different_boxes_is_counted(gzoo, capsys):
    other_box = {"box": [5, 5, 30, 30]}
    duplicates = [{"text": "a duplicate"}] * 2
    files.write_jsonl("val", [{}, other_box | {"text": "The tile"}, other_box | {"image": "1.jpg"}, *duplicates])
    files.make_source("JSONLines").read_and_validate("val")
    expected = "val: 2 texts have different boxes in one image"
    assert expected in capsys.readouterr().err
    assert expected in gzoo(*CHECK_JSONL).out


def test_partial_masks_are_counted_and_give_no_mask_ap(capsys):
    files.write_json("task_1_val.json", files.make_coco([{}, {"segmentation": []}]))
    for name in ("0.jpg", "1.jpg"):
        files.write_image(name)
    samples = files.make_source("COCOTasks").read_and_validate("val")
    assert "1 targets have no mask, so mask metrics are omitted: 1.jpg" in capsys.readouterr().err
    placement = Canvas(80, files.SIZE).place(files.SIZE)
    boxes = placement.boxes_to_canvas(torch.tensor([[10.0, 20, 95, 60]]))
    prediction = Prediction(placement, torch.tensor([0]), boxes, None, torch.ones(1, *files.SIZE))
    metrics = TaskAP().summarize([row for sample in samples for row in TaskAP().measure(sample, prediction)])
    assert metrics.keys() == {"box_map", "box_ap_task1"}


def test_report_skipped_counts_repeated_names_and_prints_once(capsys):
    files.write_jsonl("val", [{}])
    source = files.make_source("JSONLines")
    for _ in range(2):
        source.report_skipped("val", "texts that refer to no object", ["a", "a"])
    source.report_skipped("val", "other texts", [])
    assert capsys.readouterr().err == "val: left out 2 texts that refer to no object: a, a\n"


@pytest.fixture
def two_splits():
    files.write_jsonl("train", [{"image": name} for name in ("a/0.jpg", "b/0.jpg", "b/1.jpg")])
    files.write_jsonl("val", [{"image": name} for name in ("2.jpg", "3.jpg")])


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("1.jpg", ["a/0.jpg", "b/0.jpg"]),
        ("0.jpg", ["b/1.jpg"]),
        ("b/0.jpg", ["a/0.jpg", "b/1.jpg"]),
        (".\\b\\0.jpg", ["a/0.jpg", "b/1.jpg"]),
    ],
)
def test_exclude_applies_to_every_split(two_splits, capsys, entry, expected):
    source = files.make_source("JSONLines", exclude=[entry, "3.jpg"])
    assert [sample.image for sample in source.read_and_validate("train")] == [Path.cwd() / name for name in expected]
    assert [sample.image.name for sample in source.read_and_validate("val")] == ["2.jpg"]
    printed = capsys.readouterr().err
    assert f"train: left out {3 - len(expected)} images in dataset.exclude" in printed
    assert "val: left out 1 images in dataset.exclude: 3.jpg" in printed


@pytest.mark.parametrize("entry", ["9.jpg", "a/1.jpg"])
def test_unmatched_exclude_entry_is_rejected(gzoo, two_splits, entry):
    with pytest.raises(ZooError, match=f"match no image.*: {entry}"):
        files.make_source("JSONLines", exclude=[entry, "3.jpg"]).read("train")
    assert "match no image" in gzoo.expect_error(*CHECK_JSONL, "-o", f"dataset.exclude={entry}")


def test_data_check_suggests_a_working_exclude(gzoo, two_splits):
    Path("b/0.jpg").write_bytes(b"truncated")
    Path("b/1.jpg").unlink()
    override = "dataset.exclude=[b/0.jpg,b/1.jpg]"
    assert override in gzoo.expect_error(*CHECK_JSONL)
    assert "left out 2 images in dataset.exclude" in gzoo(*CHECK_JSONL, "-o", override).out
