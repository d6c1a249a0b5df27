"""Grad-CAM and gate heatmaps."""

import pytest
import torch
from PIL import Image

from grounding_zoo.inference.grad_cam import compute_explanation_maps, compute_grad_cam
from grounding_zoo.models import Pyramid
from tests.helpers import build_tiny_model, make_inputs, make_random_image


def test_grad_cam_matches_worked_example():
    """The target is 2 a - b at the first location, so the locations give 2 * 3 - 1, 2 * 1 - 4 and 2 * 1 - 1."""
    maps = torch.tensor([[3.0, 1, 1], [1, 4, 1]]).view(1, 2, 1, 3).requires_grad_()
    pyramid = Pyramid({"p3": maps}, {"p3": 8}, (8, 24), torch.tensor([[8, 24]]))
    assert compute_grad_cam(2 * maps[0, 0, 0, 0] - maps[0, 1, 0, 0], pyramid)["p3"][0].tolist() == pytest.approx(
        [1, 0, 0.2]
    )


@pytest.mark.parametrize(
    ("config", "overrides", "gates"),
    [
        ("lgfpn_tiny_shapes", {}, ["language gate 1", "union gate 1", "language gate 2", "union gate 2"]),
        ("lgfpn_tiny_shapes", {"model.neck.language_gate": False, "model.neck.depth": 1}, ["union gate 1"]),
        ("lgfpn_tiny_shapes", {"model.neck.type": "mmdet.BFP", "model.head.type": "RegressionHead"}, []),
        ("lgfpn_tiny_shapes", {"model.neck.type": "Average"}, []),
        ("nice_tiny_shapes", {}, []),
        ("toist_tiny_shapes", {}, []),
    ],
)
def test_heatmaps_explain_predicted_box_for_any_neck(config, overrides, gates):
    model = build_tiny_model(overrides, config).eval().requires_grad_(False)
    inputs = make_inputs(model, (make_random_image(90, 120), ["the red circle"]))
    rows, box = compute_explanation_maps(model, inputs)
    assert list(rows) == ["Grad-CAM", *gates] and len({len(maps) for maps in rows.values()}) == 1
    assert all(0 <= values.min() <= values.max() <= 1 for maps in rows.values() for _, values in maps)
    assert max(values.max() for _, values in rows["Grad-CAM"]) == 1
    torch.testing.assert_close(box, model.predict(inputs)[0].canvas_boxes[0], atol=1e-3, rtol=0)


def test_explain_writes_figure_and_requires_text(gzoo, checkpoint, scene):
    assert min(Image.open(gzoo("explain", checkpoint, scene, "--text", "the $ circle ^{").out.strip()).size) > 500
    assert "needs a text" in gzoo.expect_error("explain", checkpoint, scene)
