"""Writes rule-generated preferences among the scenes' objects, as COCO-Tasks."""

import json
from collections.abc import Sequence
from pathlib import Path

from grounding_zoo.data.synthetic.scenes import Scene, SceneObject
from grounding_zoo.data.synthetic.writers.referring import make_image_record

# The format has only COCO's classes, so a circle is a sports ball, a triangle a kite and a square a book.
COCO_CLASS = {"circle": 37, "triangle": 38, "square": 84}
# By task: the attribute sets of suitable objects, best first. The best set that occurs in a scene is preferred.
PREFERENCES = {
    1: [{"square"}, {"large", "circle"}],  # step on
    2: [{"large", "circle"}, {"large", "square"}],  # sit comfortably on
    7: [{"triangle"}, {"small", "square"}],  # dig hole with
    10: [{"red"}, {"yellow"}, {"blue", "circle"}],  # serve wine with
}


def select_preferred_objects(task: int, objects: Sequence[SceneObject]) -> list[SceneObject]:
    """Return the objects that are preferred for the task number ``task``."""
    matches = (
        [item for item in objects if attributes <= {item.size, item.color, item.shape}]
        for attributes in PREFERENCES[task]
    )
    return next(filter(None, matches), [])


def write_task_files(root: Path, split: str, scenes: Sequence[Scene]) -> None:
    directory = root / "coco-tasks" / "annotations"
    directory.mkdir(parents=True, exist_ok=True)
    objects = [(scene, scene_object, scene_object.polygon) for scene in scenes for scene_object in scene.objects]
    for task in PREFERENCES:
        annotations = [
            {
                "id": annotation_id,
                "image_id": scene.id,
                "category_id": int(scene_object in select_preferred_objects(task, scene.objects)),
                "COCO_category_id": COCO_CLASS[scene_object.shape],
                "bbox": scene_object.xywh,
                "area": scene_object.side**2,
                "segmentation": [polygon],
                "iscrowd": 0,
            }
            for annotation_id, (scene, scene_object, polygon) in enumerate(objects, 1)
        ]
        categories = [{"id": 0, "name": "other"}, {"id": 1, "name": "preferred"}]
        content = {"images": list(map(make_image_record, scenes)), "annotations": annotations, "categories": categories}
        (directory / f"task_{task}_{split}.json").write_text(json.dumps(content))
