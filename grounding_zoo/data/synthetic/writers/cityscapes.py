"""Writes a subset of the scenes in Cityscapes' layout, with the shapes mapped to Cityscapes' fixed classes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from grounding_zoo.data.synthetic.scenes import Scene
from grounding_zoo.data.synthetic.writers.coco_panoptic import render_segment_map
from grounding_zoo.data.synthetic.writers.referring import format_file_name

# road, wall, vegetation, terrain and sky; person, rider and car.
LABEL_IDS = {"road": 7, "wall": 12, "grass": 21, "sand": 22, "sky": 23, "circle": 24, "triangle": 25, "square": 26}
MAX_SCENES = 100


def write_cityscapes_files(root: Path, split: str, scenes: Sequence[Scene]) -> None:
    image_directory, id_map_directory = (root / name / split / "shapes" for name in ("leftImg8bit", "gtFine"))
    image_directory.mkdir(parents=True)
    id_map_directory.mkdir(parents=True)
    for scene in scenes[:MAX_SCENES]:
        name = f"shapes_{scene.id:06d}_000019"
        instance_ids = (
            1000 * LABEL_IDS[scene_object.shape] + index for index, scene_object in enumerate(scene.objects)
        )
        values = np.array([0, LABEL_IDS[scene.upper], LABEL_IDS[scene.lower], *instance_ids], np.uint16)
        Image.fromarray(values[render_segment_map(scene)]).save(id_map_directory / f"{name}_gtFine_instanceIds.png")
        with Image.open(root / "train2014" / format_file_name(scene)) as image:
            image.save(image_directory / f"{name}_leftImg8bit.png", compress_level=1)
