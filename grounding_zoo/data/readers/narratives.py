"""Panoptic Narrative Grounding (Gonzalez et al., ICCV 2021), from its raw files."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from grounding_zoo.data.readers.base import Reader
from grounding_zoo.data.readers.coco_panoptic import list_id_map_directories
from grounding_zoo.data.readers.parsing import (
    group_by_image,
    index_by_id,
    normalize_id,
    parse_file_name,
    parse_image_size,
    parse_text,
    parse_xywh_box,
    wrap_parse_errors,
)
from grounding_zoo.io.files import read_json
from grounding_zoo.registry import READERS
from grounding_zoo.structures.masks import PanopticMask
from grounding_zoo.structures.sample import Caption, Referent, Region, Sample, Size
from grounding_zoo.structures.text import Span, Text


@READERS.register_module()
class PanopticNarratives(Reader):
    """Panoptic Narrative Grounding: png_coco_<split>2017.json, beside COCO's panoptic annotations.

    Args:
        match_by_box: Replace a segment with the first one that has the same box, as NICE's code does.
    """

    has_masks = True
    dataset_id = "png"

    def __init__(self, root: Path, match_by_box: bool = False) -> None:
        super().__init__(root)
        self.match_by_box = match_by_box
        self.files = self.find_files_by_split(["annotations"], "png_coco_", "2017.json")

    def layout(self) -> str:
        return (
            "annotations/png_coco_<split>2017.json, annotations/panoptic_<split>2017.json, its PNGs in "
            "annotations/panoptic_<split>2017/, images in <split>2017/"
        )

    def splits(self) -> list[str]:
        return sorted(self.files)

    def read(self, split: str) -> list[Sample]:
        return group_by_image(self.find_path([f"{split}2017", f"images/{split}2017"]), self._read_captions(split))

    def _read_captions(self, split: str) -> Iterator[tuple[str, Size, Caption]]:
        images = self._read_panoptic(f"{split}2017")
        path = self.files[split]
        content = read_json(path)
        with wrap_parse_errors(path):
            narratives = list(enumerate(content))
        for index, narrative in narratives:
            with wrap_parse_errors(path, f"narrative {index}"):
                record = f"narrative {index} (image {narrative['image_id']})"
                chunks = narrative["segments"]
                spans = align_segments(narrative["caption"], [chunk["utterance"] for chunk in chunks])
                if spans is None:
                    self.skip_record(split, "narratives whose segments do not spell their caption", record)
                    continue
                grounded = [
                    (span, [normalize_id(segment_id) for segment_id in chunk["segment_ids"]])
                    for span, chunk in zip(spans, chunks, strict=True)
                    if span and chunk["noun"] and chunk["segment_ids"]
                ]
                if not grounded:
                    self.skip_record(split, "narratives with no grounded phrase", record)
                    continue
                name, size, regions = images.get(normalize_id(narrative["image_id"]), ("", (0, 0), {}))
                if any(segment_id not in regions for _, ids in grounded for segment_id in ids):
                    self.skip_record(split, "narratives that name a segment which the panoptic file lacks", record)
                    continue
                for position, (span, chunk) in enumerate(zip(spans, chunks, strict=True)):
                    if not span and chunk.get("noun") and chunk.get("segment_ids"):
                        self.skip_record(split, "grounded phrases with no letter or digit", record, position)
                text = Text(parse_text(narrative["caption"]), tuple(span for span, _ in grounded))
                referents = tuple(Referent(tuple(regions[segment_id] for segment_id in ids)) for _, ids in grounded)
                yield name, size, Caption(text, referents)

    def _read_panoptic(self, name: str) -> dict[str, tuple[str, Size, dict[str, Region]]]:
        """Map each image id to its file name, its size, and its regions by segment id."""
        path = self.root / "annotations" / f"panoptic_{name}.json"
        id_map_directory = self.find_path(list_id_map_directories(name))
        data = read_json(path)
        regions_by_image = {}
        with wrap_parse_errors(path):
            images, categories = index_by_id(data["images"]), index_by_id(data["categories"])
            for key, annotation in index_by_id(data["annotations"], "image_id").items():
                id_map = id_map_directory / parse_file_name(annotation["file_name"])
                regions = {}
                by_box: dict[Any, Region] = {}
                for segment in index_by_id(annotation["segments_info"]).values():
                    is_thing = bool(int(categories[normalize_id(segment["category_id"])]["isthing"]))
                    region = Region(parse_xywh_box(segment["bbox"]), PanopticMask(id_map, int(segment["id"])), is_thing)
                    regions[normalize_id(segment["id"])] = (
                        by_box.setdefault(region.box, region) if self.match_by_box else region
                    )
                regions_by_image[key] = (
                    parse_file_name(images[key]["file_name"]),
                    parse_image_size(images[key]),
                    regions,
                )
        return regions_by_image


def align_segments(caption: str, chunks: Sequence[str]) -> list[Span | None] | None:
    """Return each chunk's span in ``caption``, or None if the concatenated chunks differ from the caption.

    Only letters and digits count, since the chunks' case, spacing and punctuation differ from the caption's.
    A chunk that has none has no span.
    """
    letters = [_normalize_character(character) for character in caption]
    normalized_chunks = ["".join(map(_normalize_character, chunk)) for chunk in chunks]
    if "".join(letters) != "".join(normalized_chunks):
        return None
    positions = [position for position, characters in enumerate(letters) for _ in characters]
    spans: list[Span | None] = []
    start = 0
    for chunk in normalized_chunks:
        spans.append((positions[start], positions[start + len(chunk) - 1] + 1) if chunk else None)
        start += len(chunk)
    return spans


@cache
def _normalize_character(character: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", character).casefold()))
