"""Panoptic quality, semantic mIoU and instance AP."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from grounding_zoo.data.readers import COCOPanoptic
from grounding_zoo.data.readers.panoptic import make_panoptic_sample
from grounding_zoo.evaluation import InstanceAP, PanopticQuality, SemanticIoU
from grounding_zoo.evaluation.panoptic import match_segments
from grounding_zoo.structures.canvas import Placement
from grounding_zoo.structures.categories import get_named_categories
from grounding_zoo.structures.masks import CocoMask, encode_rle, paste_mask_in_image
from grounding_zoo.structures.panoptic import (
    Category,
    ClassMap,
    Instance,
    Panoptic,
    Segment,
    Segmentation,
    sort_stuff_first,
)
from grounding_zoo.structures.predictions import Prediction

SKY, CAR, DOG = Category(1, "sky", False), Category(2, "car", True), Category(3, "dog", True)


def make_row_segmentation(ids, *segments):
    """Create a segmentation with one row of pixels."""
    return Panoptic(
        np.array([[int(id) for id in ids]]),
        [segment if isinstance(segment, Segment) else Segment(segment) for segment in segments],
    )


def compute_pq(*pairs):
    return PanopticQuality().summarize([stats for pair in pairs for stats in match_segments(*pair)])


def test_pq_matches_worked_example():
    """Sky matches at 3/4. Of three cars one matches at 2/3 and one is missed at exactly 1/2, with a false positive."""
    first = make_row_segmentation("111222330", SKY, CAR, CAR), make_row_segmentation("111122300", SKY, CAR, CAR)
    metrics = compute_pq(first, (make_row_segmentation("11", CAR), make_row_segmentation("11", DOG)))
    car = {"sq": 200 / 3, "rq": 100 / (1 + 3 / 2)}
    assert metrics["pq_stuff"] == 75 and metrics["pq_things"] == pytest.approx(car["sq"] * car["rq"] / 100 / 2)
    assert metrics["sq"] == pytest.approx((75 + car["sq"] + 0) / 3)
    assert metrics["rq"] == pytest.approx((100 + car["rq"]) / 3)


def test_pq_ignores_void_in_union_and_false_positives():
    pair = make_row_segmentation("110000000", CAR), make_row_segmentation("111110222", CAR, CAR)
    assert compute_pq(pair)["pq"] == 100
    pair = make_row_segmentation("11220", CAR, SKY), make_row_segmentation("11122", CAR, CAR)
    assert compute_pq(pair)["rq_things"] == pytest.approx(100 / 1.5)


def test_pq_ignores_crowd_regions():
    ground_truth = make_row_segmentation("11122", Segment(CAR, is_crowd=True), CAR)
    assert compute_pq((ground_truth, make_row_segmentation("11122", CAR, CAR)))["pq"] == 100
    assert compute_pq((ground_truth, make_row_segmentation("00011", CAR)))["pq"] == 100
    assert compute_pq((ground_truth, make_row_segmentation("11122", DOG, CAR)))["pq"] == 50


def test_pq_omits_empty_group(capsys):
    sky = make_row_segmentation("11", SKY)
    assert compute_pq((sky, sky)).keys() == {"pq", "sq", "rq", "pq_stuff", "sq_stuff", "rq_stuff"}
    assert "pq_things is absent" in capsys.readouterr().err
    assert compute_pq((make_row_segmentation("00"), make_row_segmentation("00"))) == {}


class InMemorySegmentation(Segmentation):
    def decode(self, size):
        return self.path


def make_prediction(size, **fields):
    return Prediction(Placement(size, size, size), torch.zeros(0), fields.pop("boxes", torch.zeros(0, 4)), **fields)


def test_semantic_iou_matches_worked_example():
    ground_truth, classes = make_row_segmentation("112200", SKY, Segment(CAR, is_crowd=True)), [SKY, CAR, DOG]
    predicted = Panoptic(ground_truth.ids, [], ClassMap(np.array([[0, 1, 1, 1, 2, 0]], np.uint8), classes))
    rows = SemanticIoU().measure(
        make_panoptic_sample(Path("x"), None, InMemorySegmentation(ground_truth, 1, None)),
        make_prediction((1, 6), panoptic=predicted),
    )
    assert SemanticIoU().summarize(rows) == pytest.approx({"miou": 100 * (1 / 2 + 2 / 3) / 2})


def test_ground_truth_as_prediction_gives_100(fixture_directory):
    reader = COCOPanoptic(fixture_directory / "data/coco")
    metrics = PanopticQuality(), SemanticIoU()
    rows = ([], [])
    samples, classes = reader.read("val"), sort_stuff_first(reader.categories("val"))
    assert [category[1:] for category in classes] == [category[1:] for category in get_named_categories("coco")]
    assert len(samples) == 85
    for sample in samples:
        ground_truth = sample.segmentation.decode(sample.size)
        predicted = Panoptic(
            ground_truth.ids,
            [Segment(segment.category) for segment in ground_truth.segments],
            ClassMap(ground_truth.labels(classes), classes),
        )
        for metric, metric_rows in zip(metrics, rows, strict=True):
            metric_rows += metric.measure(sample, make_prediction(sample.size, panoptic=predicted))
    values = metrics[0].summarize(rows[0]) | metrics[1].summarize(rows[1])
    assert len(values) == 10 and set(values.values()) == {100}


@given(st.integers(0, 9999))
def test_instance_ap_matches_pycocotools(seed):
    rng = random.Random(seed)
    size = 24, 32
    rows = []
    ground_truth = {"images": [], "annotations": [], "categories": [{"id": 2}, {"id": 3}]}
    predicted = []

    def sample_object(anchor_box=None):
        x, y = rng.randint(0, 16), rng.randint(0, 10)
        box = (
            [value + rng.random() * 2 for value in anchor_box]
            if anchor_box
            else [x, y, x + rng.randint(6, 13), y + rng.randint(6, 11)]
        )
        box, grid = np.float32(box).tolist(), np.float32([[rng.random() + 0.4 for _ in range(3)] for _ in range(3)])
        return (
            box,
            grid,
            {
                "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]],
                "segmentation": encode_rle(paste_mask_in_image(grid, box, size)),
            },
        )

    for image in range(1, 4):
        instances, objects = [], []
        for index in range(rng.randint(image == 1, 4)):
            box, _, record = sample_object()
            category = rng.choice([CAR, DOG])
            is_crowd = index > 0 and rng.random() < 0.3
            instances.append(Instance(category, box, CocoMask(record["segmentation"]), is_crowd))
            record |= {"id": len(ground_truth["annotations"]) + 1, "image_id": image, "category_id": category.id}
            ground_truth["annotations"].append(record | {"iscrowd": int(is_crowd), "area": 50})
        for instance in instances * 2 + [None]:
            objects.append(
                (
                    rng.randint(1, 8) / 8,
                    instance.category if instance else CAR,
                    *sample_object(instance and instance.box),
                )
            )
        scores, categories, boxes, grids, records = zip(
            *sorted(objects, key=lambda detection: -detection[0]), strict=True
        )
        predicted += [
            record | {"image_id": image, "category_id": category.id, "score": score}
            for record, category, score in zip(records, categories, scores, strict=True)
        ]
        ground_truth["images"].append({"id": image, "height": 24, "width": 32})
        fields = {"scores": torch.tensor(scores), "labels": [category.name for category in categories]}
        prediction = make_prediction(size, boxes=torch.tensor(boxes), box_masks=torch.tensor(np.stack(grids)), **fields)
        rows += InstanceAP().measure(
            make_panoptic_sample(Path(str(image)), size, InMemorySegmentation(None, image, tuple(instances))),
            prediction,
        )
    metrics = InstanceAP().summarize(rows)
    api = COCO()
    api.dataset = ground_truth | {"info": {}}
    api.createIndex()
    for kind, name in (("segm", "mask"), ("bbox", "box")):
        reference = COCOeval(api, api.loadRes(predicted), kind)
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
        assert [metrics[f"{name}_ap"], metrics[f"{name}_ap50"]] == pytest.approx(100 * reference.stats[:2])
