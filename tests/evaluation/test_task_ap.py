"""Tests of the TaskAP metric."""

import contextlib
import io
import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from grounding_zoo.data.readers import COCOTasks
from grounding_zoo.evaluation import TaskAP
from grounding_zoo.structures.canvas import Canvas
from grounding_zoo.structures.masks import encode_rle
from grounding_zoo.structures.predictions import Prediction
from tests.models.test_toist import make_task_annotations

xywh_boxes = st.tuples(*[st.sampled_from([0, 2, 8])] * 2, *[st.sampled_from([6, 8, 12])] * 2)
image_ids = st.integers(1, 3)


@given(
    st.lists(st.tuples(image_ids, st.booleans(), st.booleans(), xywh_boxes), max_size=10),
    st.lists(
        st.tuples(image_ids, st.sampled_from([0.25, 0.5, 0.75, 0.875]), xywh_boxes, xywh_boxes), min_size=1, max_size=14
    ),
)
def test_task_ap_matches_pycocotools(tmp_path_factory, objects, detections):
    directory = tmp_path_factory.mktemp("tasks")
    gt_objects = [(1, True, False, 0, 0, 8, 8), *((*flags, *box) for *flags, box in objects)]
    (directory / "task_3_test.json").write_text(json.dumps(make_task_annotations(gt_objects)))
    rows = []
    results = {"bbox": [], "segm": []}
    for image_id, sample in enumerate(COCOTasks(directory).read("test"), 1):
        image_detections = [detection[1:] for detection in detections if detection[0] == image_id]
        masks = -torch.ones(len(image_detections), 24, 32)
        for mask, (score, box, (x, y, w, h)) in zip(masks, image_detections, strict=True):
            mask[y : y + h, x : x + w] = 1
            record = {"image_id": image_id, "category_id": 1, "score": score}
            results["bbox"].append(record | {"bbox": list(box)})
            results["segm"].append(record | {"segmentation": encode_rle(mask.numpy() > 0)})
        boxes = torch.tensor([[x, y, x + w, y + h] for _, (x, y, w, h), _ in image_detections]).view(-1, 4)
        scores = torch.tensor([score for score, *_ in image_detections])
        placement = Canvas(32, (24, 32)).place((24, 32))
        rows += TaskAP().measure(
            sample, Prediction(placement, torch.zeros(len(image_detections)), boxes, scores, masks)
        )
    metrics = TaskAP().summarize(rows[::-1])
    for kind, name in (("bbox", "box"), ("segm", "mask")):
        with contextlib.redirect_stdout(io.StringIO()):
            ground_truth = COCO(directory / "task_3_test.json")
            evaluation = COCOeval(ground_truth, ground_truth.loadRes(results[kind]), kind)
            evaluation.params.catIds = [1]
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        assert metrics[f"{name}_map"] == metrics[f"{name}_ap_task3"] == pytest.approx(100 * evaluation.stats[1])


def test_task_ap_averages_over_tasks_with_objects(shapes):
    rows = []
    for sample in COCOTasks(shapes).read("train"):
        sample = replace(sample, captions=sample.captions[:2])
        placement = Canvas(128, (128, 128)).place(sample.size)
        boxes = torch.tensor([region.box for region in sample.referents[0].regions]).view(-1, 4)
        rows += TaskAP().measure(sample, Prediction(placement, torch.zeros(len(boxes)), boxes))
    assert TaskAP().summarize(rows) == {"box_map": 50, "box_ap_task1": 100, "box_ap_task2": 0}
