"""Writes the scenes as COCO-20i, PASCAL-5i and class directories. A class is a color and a shape."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from grounding_zoo.data.synthetic.scenes import COLORS, OUTLINES, Scene, SceneObject
from grounding_zoo.data.synthetic.writers.referring import format_file_name, make_image_record
from grounding_zoo.structures.masks import IGNORE_INDEX, CocoMask

# Each fold, which is every fourth class, has all three shapes, in colors that also occur outside the fold.
CLASSES = [f"{color} {shape}" for color in COLORS for shape in OUTLINES]
MAX_MASK_FILE_SCENES = 100
"""The maximum number of a split's scenes in the layouts that need a file for each mask."""


def _get_class_id(scene_object: SceneObject) -> int:
    return CLASSES.index(f"{scene_object.color} {scene_object.shape}") + 1


def write_class_files(root: Path, split: str, scenes: Sequence[Scene]) -> None:
    objects = [(scene, scene_object) for scene in scenes for scene_object in scene.objects]
    annotations = [
        {"id": id, "image_id": scene.id, "category_id": _get_class_id(scene_object), "iscrowd": 0}
        | {"bbox": scene_object.xywh, "area": scene_object.side**2, "segmentation": [scene_object.polygon]}
        for id, (scene, scene_object) in enumerate(objects, 1)
    ]
    categories = [{"id": id, "name": name} for id, name in enumerate(CLASSES, 1)]
    content = {"images": list(map(make_image_record, scenes)), "annotations": annotations, "categories": categories}
    (root / f"annotations/instances_{split}2014.json").write_text(json.dumps(content))
    if split != "train":
        for scene in scenes:
            _copy_image(root, scene, f"{split}2014/{format_file_name(scene)}")
    subset = scenes[:MAX_MASK_FILE_SCENES]
    _create_parent(root / f"VOC2012/ImageSets/Segmentation/{split}.txt").write_text(
        "".join(f"{scene.id:06d}\n" for scene in subset)
    )
    for scene in subset:
        _write_mask_files(root, split, scene)


def _write_mask_files(root: Path, split: str, scene: Scene) -> None:
    name = f"{scene.id:06d}"
    ids = np.zeros((scene.height, scene.width), np.uint8)
    for scene_object in scene.objects:
        ids[CocoMask([scene_object.polygon]).decode((scene.height, scene.width))] = _get_class_id(scene_object)
    for class_id in np.unique(ids)[1:]:
        _copy_image(root, scene, f"classes/{split}/{CLASSES[class_id - 1]}/{name}.jpg")
        Image.fromarray(ids == class_id).save(root / f"classes/{split}/{CLASSES[class_id - 1]}/{name}.png")
    # As in VOC: a void border around each object, and a palette.
    dilated = np.asarray(Image.fromarray(ids).filter(ImageFilter.MaxFilter(3)))
    label_image = Image.fromarray(np.where(dilated != ids, IGNORE_INDEX, ids).astype(np.uint8))
    label_image.putpalette(
        [0, 0, 0, *(value for rgb in COLORS.values() for _ in OUTLINES for value in rgb), *[224, 224, 192] * 240]
    )
    label_image.save(_create_parent(root / f"VOC2012/SegmentationClass/{name}.png"))
    _copy_image(root, scene, f"VOC2012/JPEGImages/{name}.jpg")


def _copy_image(root: Path, scene: Scene, name: str) -> None:
    shutil.copyfile(root / "train2014" / format_file_name(scene), _create_parent(root / name))


def _create_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
