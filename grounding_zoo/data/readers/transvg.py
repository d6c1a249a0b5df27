from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from grounding_zoo.data.readers.base import COCO_2014_DIRECTORIES, Reader
from grounding_zoo.data.readers.parsing import (
    group_by_image,
    parse_file_name,
    parse_text,
    parse_xywh_box,
    parse_xyxy_box,
    wrap_parse_errors,
)
from grounding_zoo.io.serialization import read_torch
from grounding_zoo.registry import READERS
from grounding_zoo.structures.sample import Caption, Region, Sample

DATASET_IDS = {
    "unc": "refcoco (unc)",
    "unc+": "refcoco+ (unc)",
    "gref": "refcocog (google)",
    "gref_umd": "refcocog (umd)",
    "referit": "refclef (berkeley)",
}


@READERS.register_module()
class TransVGLists(Reader):
    """The .pth lists of TransVG and ReSC. Their boxes are xywh, except in ReferItGame's."""

    def __init__(
        self,
        root: Path,
        name: str,
        box_format: Literal["xywh", "xyxy"] = "xywh",
        images: Sequence[str] = COCO_2014_DIRECTORIES,
    ) -> None:
        super().__init__(root)
        self.name = name
        self.dataset_id = DATASET_IDS.get(name, "")
        self.parse_box = parse_xywh_box if box_format == "xywh" else parse_xyxy_box
        # A TransVG checkout has its lists in data/ and its images in ln_data/.
        self.images = [*images, *(f"ln_data/{directory}" for directory in images)]
        self.files = self.find_files_by_split([name, f"data/{name}"], f"{name}_", ".pth")

    def layout(self) -> str:
        return f"{self.name}/{self.name}_<split>.pth, images in {self.images[0]}/"

    def splits(self) -> list[str]:
        return sorted(self.files)

    def read(self, split: str) -> list[Sample]:
        return group_by_image(self.find_path(self.images), self._read_captions(self.files[split]))

    def _read_captions(self, path: Path) -> Iterator[tuple[str, None, Caption]]:
        entries = read_torch(path)
        with wrap_parse_errors(path):
            indexed_entries = list(enumerate(entries))
        for index, entry in indexed_entries:
            with wrap_parse_errors(path, f"entry {index}"):
                name, _, box, phrase, _ = entry
                yield parse_file_name(name), None, Caption.expression(parse_text(phrase), Region(self.parse_box(box)))
