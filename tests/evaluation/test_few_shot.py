"""The few-shot segmentation metric."""

from pathlib import Path

import numpy as np
import pytest
import torch

from grounding_zoo.data.readers.classes import make_class_caption
from grounding_zoo.evaluation import FewShotIoU
from grounding_zoo.structures.canvas import Canvas
from grounding_zoo.structures.masks import CocoMask, encode_rle
from grounding_zoo.structures.predictions import Prediction
from grounding_zoo.structures.sample import Region, Sample


def test_few_shot_iou_matches_worked_example():
    """Each episode is four pixels in a row."""
    placement = Canvas(4, (1, 4)).place((1, 4))

    def measure_episode(name, gt_mask, predicted_mask, void=(0, 0, 0, 0)):
        masks = [CocoMask(encode_rle(np.array([pixels], bool))) for pixels in (gt_mask, void)]
        caption = make_class_caption(Region((0, 0, 4, 1), masks[0], label=name), Region((0, 0, 4, 1), masks[1]))
        prediction = Prediction(
            placement, torch.tensor([0]), torch.zeros(1, 4), None, torch.tensor([[predicted_mask]]) - 0.5
        )
        return FewShotIoU().measure(Sample(Path("x"), (1, 4), (caption,)), prediction)

    rows = measure_episode("a", [1, 1, 0, 0], [1, 0, 1, 0])
    rows += measure_episode("a", [1, 0, 0, 0], [1, 0, 0, 1], void=[0, 0, 0, 1])
    metrics = FewShotIoU().summarize(rows + measure_episode("b", [1, 1, 1, 0], [1, 1, 1, 0]))
    assert metrics == pytest.approx({"miou": 75, "fb_iou": 50 * (5 / 7 + 4 / 6), "iou_a": 50, "iou_b": 100})
