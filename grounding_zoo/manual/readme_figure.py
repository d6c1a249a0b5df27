"""Draws the README's figure: ``python -m grounding_zoo.manual.readme_figure docs/tasks.png``.

It shows each tiny model's best prediction among some test scenes. Models missing from work_dirs/ are trained first.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from grounding_zoo.data.synthetic.expressions import list_expressions
from grounding_zoo.data.synthetic.scenes import Scene, SceneObject, make_scene
from grounding_zoo.data.synthetic.writers.coco_tasks import select_preferred_objects
from grounding_zoo.demo.model_store import ModelStore
from grounding_zoo.inference.results import Result
from grounding_zoo.structures.boxes import iou, xywh_to_xyxy
from grounding_zoo.visualization.instances import concat_panels

PANEL_WIDTH = 384
DIG_HOLE_TASK = 7

type Example = tuple[dict[str, Any], Sequence[SceneObject]]
"""The prompt arguments of an ``Inferencer``, and the ground-truth objects."""


def _make_expression_example(scene: Scene) -> Example:
    return {"text": max(list_expressions(scene.objects[0], scene.objects), key=len)}, scene.objects[:1]


def _make_narrative_example(scene: Scene) -> Example:
    first, second = (min(list_expressions(thing, scene.objects), key=len) for thing in scene.objects[:2])
    return {"text": f"We see [{first}] and [{second}]."}, scene.objects[:2]


def _make_task_example(scene: Scene) -> Example:
    return {"text": "dig hole with something"}, select_preferred_objects(DIG_HOLE_TASK, scene.objects)


def _make_few_shot_example(scenes: Sequence[Scene], scene: Scene) -> Example:
    def find_instances(other: Scene) -> list[SceneObject]:
        target = scene.objects[0]
        return [thing for thing in other.objects if (thing.color, thing.shape) == (target.color, target.shape)]

    support = next(other for other in scenes if other is not scene and find_instances(other))
    mask = Image.new("1", (support.width, support.height))
    ImageDraw.Draw(mask).polygon(find_instances(support)[0].polygon, 1)
    return {"support": [(support.draw(), np.asarray(mask))]}, find_instances(scene)


def _compute_min_iou(result: Result, targets: Sequence[SceneObject]) -> float:
    """Return the lowest IoU of a target with its best detection, or 0 if their counts differ."""
    boxes = [detection.box for detection in result if detection.label is None or detection.score is not None]
    if not targets or len(boxes) != len(targets):
        return 0.0
    gt_boxes = xywh_to_xyxy(torch.tensor([target.xywh for target in targets]))
    return float(iou(gt_boxes[:, None], torch.tensor(boxes)).amax(1).min())


def draw_figure() -> Image.Image:
    """Draw one panel for each paper."""
    models = ModelStore((), None, None, "fp32")
    scenes = [make_scene(0, "testA", index, index) for index in range(200)]
    square_scenes = [scene for scene in scenes if scene.width == scene.height]
    papers: dict[str, tuple[str, Callable[[Scene], Example]]] = {
        "lgfpn": ("LG-FPN: a referring expression", _make_expression_example),
        "nice": ("NICE: a narrative", _make_narrative_example),
        "toist": ("TOIST: a task", _make_task_example),
        "cyctr": ("CyCTR: an example with its mask", partial(_make_few_shot_example, scenes)),
        "upsnet": ("UPSNet: everything", lambda scene: ({}, scene.objects)),
    }
    panels = []
    for index, (paper, (title, make_example)) in enumerate(papers.items()):
        candidates = []
        for scene in square_scenes[index :: len(papers)]:
            prompt, targets = make_example(scene)
            candidates.append((models[f"{paper}_tiny_shapes"](scene.draw(), **prompt), targets))
        best_result, _ = max(candidates, key=lambda candidate: _compute_min_iou(*candidate))
        panel = best_result.draw()
        size = (PANEL_WIDTH, panel.height * PANEL_WIDTH // panel.width)
        panels.append((title, panel.resize(size, Image.Resampling.LANCZOS)))
    return concat_panels(panels)


if __name__ == "__main__":
    draw_figure().quantize(256, Image.Quantize.FASTOCTREE).save(sys.argv[1], optimize=True)
