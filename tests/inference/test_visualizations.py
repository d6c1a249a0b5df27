"""The memory use and the layout of visualizations."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageColor

from grounding_zoo import ZooError
from grounding_zoo.inference.inputs import NamedImage
from grounding_zoo.inference.results import Result
from grounding_zoo.inference.visualization_writer import VisualizationWriter
from grounding_zoo.structures.canvas import Canvas
from grounding_zoo.structures.predictions import Prediction
from grounding_zoo.structures.text import Text
from grounding_zoo.tasks import PromptInput
from grounding_zoo.visualization.curves import save_curves
from grounding_zoo.visualization.instances import PALETTE, concat_panels


def create_result(text_count, phrase_indices=None):
    """Create a 512x128 image's result, by default with one mask for each text."""
    phrases = torch.tensor(range(text_count) if phrase_indices is None else phrase_indices)
    boxes = torch.tensor([[4.0, 2, 40, 12]]).expand(len(phrases), 4)
    placement = Canvas(64, (16, 64)).place((128, 512))
    prediction = Prediction(placement, phrases, boxes, None, torch.ones(len(phrases), 4, 16))
    texts = [Text.whole(f"text {index}") for index in range(text_count)]
    return Result(NamedImage(Image.new("RGB", (512, 128)), "x.jpg"), PromptInput(texts), prediction)


def test_page_size_does_not_depend_on_the_text_count():
    small, large = create_result(13), create_result(1000)
    assert (small.page_count, large.page_count) == (2, 84)
    assert large.draw().size == large.draw(83).size == small.draw().size
    with pytest.raises(ZooError, match="page must be from 1 to 84, not 85"):
        large.draw(85)


def test_each_page_is_written_with_its_texts_objects():
    paths = VisualizationWriter(Path("output"), []).save_result(create_result(25, phrase_indices=[12]))
    assert [path.name for path in paths] == ["x.pred.png", "x.page2.pred.png", "x.page3.pred.png"]
    color = ImageColor.getrgb(PALETTE[0])
    assert [(np.asarray(Image.open(path)) == color).all(-1).any() for path in paths] == [False, True, False]


def test_masks_are_drawn_one_at_a_time():
    result = create_result(1, phrase_indices=[0] * 40)
    create_result(1).draw()  # Fills the caches.
    tracemalloc.start()
    result.draw()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 15 * 512 * 128


@pytest.mark.parametrize("title", ["Worst prompt: accuracy = 100%, mean_iou = 100%", "x" * 80])
def test_title_stays_above_its_panel(title):
    panel = Image.new("RGB", (200, 300), "white")
    is_text = np.asarray(concat_panels([(title, panel), ("", panel)]).convert("L")) < 255
    assert is_text[:, :200].any() and not is_text[:, 200:].any() and not is_text[-300:].any()


def test_legend_does_not_cover_the_curves(tmp_path, monkeypatch):
    names = ["loss", *(f"loss_contrastive_alignment_{index}" for index in range(14)), "val/mask_miou"]
    log = tmp_path / "run/vis_data/scalars.json"
    log.parent.mkdir(parents=True)
    log.write_text("\n".join(json.dumps({"step": step} | dict.fromkeys(names, 1 / step)) for step in range(1, 20)))
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **kwargs: figures.append(figure))
    save_curves(tmp_path, "title", "val")
    (figure,) = figures
    figure.draw_without_rendering()
    legends = [axes.get_legend().get_window_extent() for axes in figure.axes]
    assert not legends[0].overlaps(legends[1])
    for legend, axes in zip(legends, figure.axes, strict=True):
        assert legend.y1 <= axes.xaxis.label.get_window_extent().y0
