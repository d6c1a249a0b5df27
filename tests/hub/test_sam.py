"""SAMRefiner, against transformers' processor and model."""

import numpy as np
import pytest
import torch
from PIL import Image

from grounding_zoo import Inferencer, ZooError
from grounding_zoo.data.datasets import EvalDataset
from grounding_zoo.data.readers import Refer
from grounding_zoo.evaluation import ReferringMetric
from grounding_zoo.models.postprocessing import DetectionFilter
from grounding_zoo.models.refiners.class_masks import find_peak_points, merge_candidates
from tests.helpers import PHOTOS, build_tiny_model, make_random_image, run_inference

TEXTS = ["the red circle", "the left square"]


@torch.no_grad()
def assert_masks_match_transformers(checkpoint, model_name, image):
    from transformers import AutoImageProcessor, SamModel, SamProcessor

    result = Inferencer(checkpoint, masks=True, overrides={"model.refiner.model_name": model_name})(image, TEXTS)
    processor = SamProcessor(AutoImageProcessor.from_pretrained(model_name))
    inputs = processor(image, input_boxes=[[list(detection.box) for detection in result]], return_tensors="pt")
    outputs = SamModel.from_pretrained(model_name).eval()(**inputs)
    (expected,) = processor.post_process_masks(
        outputs.pred_masks, inputs["original_sizes"], inputs["reshaped_input_sizes"]
    )
    expected = expected[range(len(TEXTS)), outputs.iou_scores[0].argmax(1)]
    assert 0 < expected.float().mean() < 1
    assert (np.stack([detection.mask for detection in result]) != expected.numpy()).mean() < 1e-4
    assert [detection.box for detection in result] == [
        detection.box for detection in Inferencer(checkpoint)(image, TEXTS)
    ]


def test_sam_masks_match_transformers(checkpoint, small_sam):
    assert_masks_match_transformers(checkpoint, small_sam, make_random_image(150, 230))


@pytest.mark.slow
def test_real_sam_masks_match_transformers(checkpoint):
    assert_masks_match_transformers(checkpoint, "facebook/sam-vit-base", Image.open(PHOTOS / "coffee.jpg"))


def test_sam_encodes_image_once_and_only_when_mask_is_read(checkpoint, small_sam, scene):
    inferencer = Inferencer(checkpoint, masks=True, overrides={"model.refiner.model_name": small_sam})
    calls = []
    inferencer.model.refiner.body.vision_encoder.register_forward_hook(lambda *_: calls.append(1))

    first, second = (inferencer(scene, text) for text in TEXTS)
    other_image = inferencer(make_random_image(50, 60), TEXTS[0])
    inferencer(scene, TEXTS, threshold=1).draw()
    assert first[0].box and not calls
    assert first[0].mask.shape == second[0].mask.shape and len(calls) == 1
    assert other_image[0].mask.shape == (50, 60) and len(calls) == 2


@pytest.mark.slow
def test_masks_option_adds_mask_metrics_and_is_exported(checkpoint, small_sam, gzoo, shapes, scene):
    options = "--masks", "-o", f"model.refiner.model_name={small_sam}"
    assert "mask_miou" in gzoo("test", checkpoint, "--data-root", shapes, *options).out
    gzoo("export", checkpoint, "exported", *options)
    expected = Inferencer(checkpoint, masks=True, overrides={"model.refiner.model_name": small_sam})(scene, TEXTS)
    assert Inferencer("exported")(scene, TEXTS).records() == expected.records()


@pytest.mark.slow
def test_few_shot_box_encloses_refined_mask(checkpoint_factory, small_sam):
    overrides = {"model.refiner.model_name": small_sam, "model.head.prior_threshold": 0.5}
    (detection,) = run_inference(
        Inferencer(checkpoint_factory("cyctr"), masks=True, overrides=overrides), make_random_image(96, 128)
    )
    rows, columns = detection.mask.nonzero()
    assert detection.box == pytest.approx((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), abs=4)


def test_mask_metrics_count_image_without_detections(checkpoint, small_sam, shapes):
    model = Inferencer(checkpoint, masks=True, overrides={"model.refiner.model_name": small_sam}).model
    inputs, sample = EvalDataset(Refer(shapes, "refcoco", "unc").read("val"), model.canvas).load_example(0)
    (prediction,) = model.predict(inputs, DetectionFilter(threshold=1))
    metric = ReferringMetric()
    assert metric.summarize(metric.measure(sample, prediction))["mask_miou"] == 0


def test_image_too_thin_for_sam_is_rejected(checkpoint, small_sam):
    inferencer = Inferencer(checkpoint, masks=True, overrides={"model.refiner.model_name": small_sam})
    with pytest.raises(ZooError, match="cannot resize an image of 3000x1"):
        inferencer(make_random_image(1, 3000), TEXTS).records()


def test_sam_is_rejected_for_panoptic_head():
    with pytest.raises(ZooError, match="already segments every pixel"):
        build_tiny_model({"model.refiner": "SAMRefiner"}, "upsnet_tiny_shapes")


def make_logits(*boxes):
    logits = torch.full((20, 30), -9.0)
    for x1, y1, x2, y2 in boxes:
        logits[y1:y2, x1:x2] = 9
    return logits


def test_peak_points_start_at_maximum_and_stay_on_foreground():
    logits = make_logits((1, 2, 4, 5), (10, 8, 20, 18))
    logits[3, 2] = 12
    points = find_peak_points(logits)
    assert len(points) == 5 and points[0].tolist() == [2.5, 3.5] and all(logits[int(y), int(x)] > 0 for x, y in points)


def test_merge_candidates_selects_those_that_agree_with_coarse_mask():
    left, right, everything = (1, 1, 9, 9), (20, 10, 28, 18), (0, 0, 30, 20)
    coarse = make_logits((2, 1, 10, 9), (19, 10, 28, 19))
    merged = merge_candidates(coarse, torch.stack([make_logits(box) for box in (everything, left, right)]))
    assert torch.equal(merged > 0, make_logits(left, right) > 0)
    assert torch.equal(merge_candidates(coarse, make_logits(everything)[None]) > 0, coarse > 0)
