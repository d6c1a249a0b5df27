from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grounding_zoo.data.readers.panoptic import PanopticReader, make_panoptic_sample
from grounding_zoo.errors import ZooError
from grounding_zoo.registry import READERS
from grounding_zoo.structures.categories import CITYSCAPES
from grounding_zoo.structures.mask_files import read_ids
from grounding_zoo.structures.masks import require_mask_size
from grounding_zoo.structures.panoptic import Category, Panoptic, Segment, Segmentation
from grounding_zoo.structures.sample import Sample

IMAGE_SUFFIX = "_leftImg8bit.png"
ID_MAP_SUFFIX = "_gtFine_instanceIds.png"
CATEGORIES_BY_ID = {category.id: category for category in CITYSCAPES}


@dataclass(frozen=True, slots=True)
class CityscapesSegmentation(Segmentation):
    """An id map. A value from 1000 up is label id * 1000 + instance. A lower one is stuff, or a thing class's crowd."""

    def decode(self, size: tuple[int, int]) -> Panoptic:
        stored = require_mask_size(read_ids(self.path), size, self.path)
        if stored.dtype.itemsize < 2:
            raise ZooError(f"{self.path} has 8 bits, too few for instance ids. Was it converted, or is it labelIds?")
        areas = np.bincount(stored.ravel())
        segments = []
        segment_ids = np.zeros(len(areas), np.int32)
        for value in np.flatnonzero(areas).tolist():
            if category := CATEGORIES_BY_ID.get(value // 1000 or value):
                segments.append(Segment(category, category.is_thing and value < 1000))
                segment_ids[value] = len(segments)
        return Panoptic(segment_ids[stored], segments)


@READERS.register_module()
class Cityscapes(PanopticReader):
    """Cityscapes in its download layout: leftImg8bit/ and gtFine/. Its test split has no public labels."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.image_directory, self.id_map_directory = (
            self.find_path([name, f"{name}_trainvaltest/{name}"]) for name in ("leftImg8bit", "gtFine")
        )

    def layout(self) -> str:
        return f"leftImg8bit/<split>/<city>/*{IMAGE_SUFFIX}, gtFine/<split>/<city>/*{ID_MAP_SUFFIX}"

    def splits(self) -> list[str]:
        return [split for split in ("train", "val") if (self.id_map_directory / split).is_dir()]

    def categories(self, split: str) -> list[Category]:
        return CITYSCAPES

    def read(self, split: str) -> list[Sample]:
        """List a sample for each image or id map, so that validation reports whichever of the two is missing."""
        locations = [
            (directory / split, suffix)
            for directory, suffix in ((self.image_directory, IMAGE_SUFFIX), (self.id_map_directory, ID_MAP_SUFFIX))
        ]
        names = {
            f"{path.parent.name}/{path.name.removesuffix(suffix)}"
            for directory, suffix in locations
            for path in directory.glob(f"*/[!.]*{suffix}")
        }
        misplaced_maps = sorted((self.id_map_directory / split).glob(f"[!.]*{ID_MAP_SUFFIX}"))
        if misplaced_maps and not names:
            raise ZooError(f"Cityscapes requires a directory for each city, but {misplaced_maps[0]} is not in one.")
        for path in misplaced_maps:
            self.skip_record(split, "id maps outside a city's directory", path.name)
        if names and not any(
            _may_have_segments(self.id_map_directory / split / f"{name}{ID_MAP_SUFFIX}") for name in sorted(names)
        ):
            raise ZooError(f"No id map in {self.id_map_directory / split} has a segment of a Cityscapes class.")
        return [
            make_panoptic_sample(
                self.image_directory / split / f"{name}{IMAGE_SUFFIX}",
                None,
                CityscapesSegmentation(self.id_map_directory / split / f"{name}{ID_MAP_SUFFIX}", Path(name).name, None),
            )
            for name in sorted(names)
        ]


def _may_have_segments(path: Path) -> bool:
    """Return False only for a valid id map without segments. An invalid one is reported when it is used."""
    try:
        height, width = read_ids(path).shape
        return bool(CityscapesSegmentation(path, path.name, None).decode((height, width)).segments)
    except ZooError:
        return True
