from collections.abc import Iterator, Sequence
from pathlib import Path

from grounding_zoo.data.readers.base import COCO_2014_DIRECTORIES, Reader
from grounding_zoo.data.readers.parsing import (
    group_by_image,
    index_by_id,
    parse_file_name,
    parse_image_size,
    parse_text,
    parse_xywh_box,
    wrap_parse_errors,
)
from grounding_zoo.io.files import read_json
from grounding_zoo.registry import READERS
from grounding_zoo.structures.sample import Caption, Region, Sample, Size

ANNOTATION_DIRECTORIES = (".", "mdetr_annotations", "OpenSource", "annotations")
DATASET_IDS = {"refcoco": "refcoco (unc)", "refcoco+": "refcoco+ (unc)", "refcocog": "refcocog (umd)"}


@READERS.register_module()
class MDETRJson(Reader):
    """MDETR's finetune_<name>_<split>.json, which has an image record for each phrase."""

    def __init__(self, root: Path, name: str, images: Sequence[str] = COCO_2014_DIRECTORIES) -> None:
        super().__init__(root)
        self.name = name
        self.dataset_id = DATASET_IDS.get(name, "")
        self.images = images
        self.files = self.find_files_by_split(ANNOTATION_DIRECTORIES, f"finetune_{name}_", ".json")

    def layout(self) -> str:
        return f"mdetr_annotations/finetune_{self.name}_<split>.json, images in {self.images[0]}/"

    def splits(self) -> list[str]:
        return sorted(self.files)

    def read(self, split: str) -> list[Sample]:
        return group_by_image(self.find_path(self.images), self._read_captions(self.files[split]))

    def _read_captions(self, path: Path) -> Iterator[tuple[str, Size, Caption]]:
        data = read_json(path)
        with wrap_parse_errors(path):
            images, annotations = index_by_id(data["images"]), index_by_id(data["annotations"], "image_id")
            if annotations.keys() != images.keys() or len(data["annotations"]) != len(images):
                raise ValueError("each image record must have exactly one annotation")
        for key, image in images.items():
            with wrap_parse_errors(path, f"image record {key}"):
                region = Region(parse_xywh_box(annotations[key]["bbox"]))
                caption = Caption.expression(parse_text(image["caption"]), region)
                yield parse_file_name(image["file_name"]), parse_image_size(image), caption
