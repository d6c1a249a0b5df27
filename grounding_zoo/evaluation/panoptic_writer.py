"""Predictions in COCO's panoptic format, written image by image."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from PIL import Image

from grounding_zoo.errors import ZooError
from grounding_zoo.evaluation.base import Metric
from grounding_zoo.io.files import atomic_write, read_json, write_json
from grounding_zoo.structures.panoptic import Category
from grounding_zoo.structures.predictions import Prediction
from grounding_zoo.structures.sample import Sample

INFO = {"description": "Predictions of a Grounding Zoo model"}


class PanopticWriter(Metric):
    """Write NAME.json, and a PNG for each image in NAME/, with the dataset's image and category ids."""

    def __init__(self, path: Path, categories: Sequence[Category], samples: Sequence[Sample]) -> None:
        self.path = path
        self.directory = path.with_suffix("")
        self.categories = {category.name: category for category in categories}
        stems = Counter(sample.segmentation.path.stem.lower() for sample in samples if sample.segmentation)
        self.duplicate_stems = {stem for stem, count in stems.items() if count > 1}
        if path.suffix != ".json":
            raise ZooError(f"--results must name a .json file, got {path}. The PNGs go into a directory beside it.")
        # The ground truth has the same layout, and a mistyped path must not overwrite it.
        if (path.exists() or self.directory.exists()) and not _is_previous_output(path):
            raise ZooError(
                f"{path} or {self.directory} exists, and holds no earlier results. Use another --results path."
            )

    def begin(self) -> None:
        """Mark the path as this writer's output, so that an interrupted run can be repeated."""
        write_json(self.path, {"info": INFO})

    def measure(self, sample: Sample, prediction: Prediction) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        panoptic = prediction.panoptic
        annotation = sample.segmentation
        assert panoptic is not None and annotation is not None
        # Parent directories could escape the output directory, so they are dropped. The id separates equal stems.
        stem = annotation.path.stem
        height, width = panoptic.ids.shape
        name = (
            f"{stem}-{quote(str(annotation.image_id), '')}.png"
            if stem.lower() in self.duplicate_stems
            else f"{stem}.png"
        )
        with atomic_write(self.directory / name) as file:
            colors = panoptic.ids.astype("<u4")[..., None].view(np.uint8)[..., :3]
            Image.fromarray(colors).save(file, "PNG", compress_level=1)
        areas = np.bincount(panoptic.ids.ravel())
        segments = [
            {"id": segment_id, "category_id": self.categories[segment.category.name].id, "iscrowd": 0}
            | {"area": int(areas[segment_id]), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for segment_id, (segment, (x1, y1, x2, y2)) in enumerate(
                zip(panoptic.segments, panoptic.boxes(), strict=True), 1
            )
        ]
        image = {"id": annotation.image_id, "file_name": sample.image.name, "height": height, "width": width}
        return [(image, {"image_id": annotation.image_id, "file_name": name, "segments_info": segments})]

    def summarize(self, rows: Sequence[Any]) -> dict[str, float]:
        return {}

    def save(self, rows: Sequence[Any]) -> list[tuple[str, Path]]:
        images, annotations = zip(*rows, strict=True)
        categories = [
            {"id": category_id, "name": name, "isthing": int(is_thing)}
            for category_id, name, is_thing in self.categories.values()
        ]
        write_json(self.path, {"info": INFO, "images": images, "annotations": annotations, "categories": categories})
        return [("Results", self.path)]


def _is_previous_output(path: Path) -> bool:
    content = read_json(path) if path.is_file() else None
    return isinstance(content, dict) and content.get("info") == INFO
