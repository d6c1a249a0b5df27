"""Writes the scenes in COCO's 2017 layout, with panoptic annotations."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from grounding_zoo.data.synthetic.scenes import LOWER_STUFF, OUTLINES, UPPER_STUFF, Scene
from grounding_zoo.data.synthetic.writers.referring import format_file_name, make_image_record
from grounding_zoo.structures.masks import CocoMask

CLASSES = [*OUTLINES, *UPPER_STUFF, *LOWER_STUFF]
CATEGORIES = [{"id": id, "name": name, "isthing": int(name in OUTLINES)} for id, name in enumerate(CLASSES, 1)]
UPPER_ID, LOWER_ID, FIRST_THING_ID = 1, 2, 3


def write_panoptic_files(root: Path, split: str, scenes: Sequence[Scene]) -> None:
    image_directory, id_map_directory = root / f"{split}2017", root / "annotations" / f"panoptic_{split}2017"
    image_directory.mkdir()
    id_map_directory.mkdir(parents=True)
    content: dict[str, Any] = {"images": [], "annotations": [], "categories": CATEGORIES}
    for scene in scenes:
        name = f"{scene.id:012d}"
        ids = render_segment_map(scene)
        shutil.copyfile(root / "train2014" / format_file_name(scene), image_directory / f"{name}.jpg")
        rgb = np.zeros((*ids.shape, 3), np.uint8)
        rgb[..., 0] = ids
        Image.fromarray(rgb).save(id_map_directory / f"{name}.png", compress_level=1)
        classes = [scene.upper, scene.lower, *(scene_object.shape for scene_object in scene.objects)]
        segments = [
            _make_segment_record(segment_id, class_name, ids == segment_id)
            for segment_id, class_name in enumerate(classes, UPPER_ID)
        ]
        content["images"].append({**make_image_record(scene), "file_name": f"{name}.jpg"})
        content["annotations"].append({"image_id": scene.id, "file_name": f"{name}.png", "segments_info": segments})
    id_map_directory.with_suffix(".json").write_text(json.dumps(content))


def render_segment_map(scene: Scene) -> np.ndarray:
    """Return the scene's (H, W) uint8 segment ids."""
    size = scene.height, scene.width
    ids = np.full(size, UPPER_ID, np.uint8, order="F")
    for segment_id, polygon in enumerate(
        [scene.lower_polygon, *(scene_object.polygon for scene_object in scene.objects)], LOWER_ID
    ):
        ids[CocoMask([polygon]).decode(size)] = segment_id
    return ids


def _make_segment_record(segment_id: int, class_name: str, mask: np.ndarray) -> dict[str, Any]:
    box = coco.toBbox(coco.encode(np.asfortranarray(mask, np.uint8))).astype(int).tolist()
    return {
        "id": segment_id,
        "category_id": CLASSES.index(class_name) + 1,
        "iscrowd": 0,
        "area": int(mask.sum()),
        "bbox": box,
    }
