"""A metric plugin that evaluates the prior mask alone at every threshold in one pass: the training-free baseline.

gzoo test MODEL --plugin projects/cyctr/prior_sweep.py -o model.head.prior_threshold=0 dataset.metrics=PriorSweep
"""

from collections.abc import Sequence
from typing import Any

from grounding_zoo.evaluation import FewShotIoU, Metric
from grounding_zoo.evaluation.few_shot import ConfusionRecord, compute_confusion_matrix
from grounding_zoo.registry import METRICS
from grounding_zoo.structures.predictions import Prediction
from grounding_zoo.structures.sample import Sample

THRESHOLDS = [step / 20 for step in range(2, 19)]


@METRICS.register_module()
class PriorSweep(Metric):
    """mIoU and FB-IoU at the threshold that is best on the evaluated episodes, which favors the baseline."""

    def __init__(self) -> None:
        self.iou = FewShotIoU()

    def measure(self, sample: Sample, prediction: Prediction) -> list[tuple[float, Any]]:
        priors = prediction.canvas_masks
        rows = []
        assert priors is not None
        for caption, prior in zip(sample.captions, priors, strict=True):
            gt_labels = caption.labels(prediction.placement.original)
            values = prediction.placement.values_from_canvas(prior).numpy()
            rows += [
                (
                    threshold,
                    ConfusionRecord(caption.text.string, compute_confusion_matrix(gt_labels, values > threshold)),
                )
                for threshold in THRESHOLDS
            ]
        return rows

    def summarize(self, rows: Sequence[tuple[float, Any]]) -> dict[str, float]:
        scores = {
            threshold: self.iou.summarize([row for row_threshold, row in rows if row_threshold == threshold])
            for threshold in THRESHOLDS
        }
        best = max(scores, key=lambda threshold: scores[threshold]["miou"])
        return {"miou": scores[best]["miou"], "fb_iou": scores[best]["fb_iou"], "threshold": best}
