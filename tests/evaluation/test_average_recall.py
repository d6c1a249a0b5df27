"""Tests of the AverageRecall metric."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grounding_zoo.evaluation import AverageRecall
from grounding_zoo.evaluation.average_recall import PhraseIoUs


@given(st.lists(st.tuples(st.booleans(), st.floats(0, 1)), min_size=1, max_size=8))
def test_average_recall_equals_area_under_recall_curve(items):
    metrics = AverageRecall().summarize([PhraseIoUs(is_thing, False, {"box_ar": iou}) for is_thing, iou in items])
    stuff = np.array([iou for is_thing, iou in items if not is_thing])
    assert "box_ar_plurals" not in metrics and ("box_ar_stuff" in metrics) == bool(len(stuff))
    if len(stuff):
        area = (stuff[:, None] >= np.arange(0, 1, 1e-4)).mean()
        assert metrics["box_ar_stuff"] == pytest.approx(100 * area, abs=0.011)
