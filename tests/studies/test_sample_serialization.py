"""The stored form of a sample, from which job keys are computed."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from grounding_zoo.data.sample_serialization import STORED_FORMATS, serialize_sample
from grounding_zoo.structures.mask_files import ObjectMask
from grounding_zoo.structures.masks import CocoMask, FileMask, PaintedMask
from grounding_zoo.structures.sample import Caption, Region, Sample


def serialize_with_mask(mask, root="/data", image="1.jpg"):
    caption = Caption.expression("café", Region((0.0, 1.0, 2.5, 3.0), mask))
    return serialize_sample(Sample(Path(root, image), (4, 6), (caption,)), Path(root)).decode()


def test_serialize_sample_matches_stored_format():
    mask = PaintedMask(((CocoMask([[0, 1.5, 2, 3, 4, 5]]), True), (ObjectMask(Path("/data/masks/1.png")), False)))
    assert serialize_with_mask(mask) == (
        "Sample(image=Posix/1.jpg'), size=(4, 6), captions=(Caption(text=Text(string='café', spans=((0, 4),)), "
        "referents=(Referent(regions=(Region(box=(0.0, 1.0, 2.5, 3.0), mask=PaintedMask(layers=("
        "(CocoMask(segmentation=[[0, 1.5, 2, 3, 4, 5]]), True), (ObjectMask(path=Posix/masks/1.png'), label=1), False)"
        ")), is_thing=True, label='', area=None),)),), task=None, crowds=(), supports=()),), segmentation=None)"
    )


@pytest.mark.parametrize("root", [".", "relative", "../parent", "/owner's data"])
@pytest.mark.parametrize("image", ["1.jpg", ".hidden.jpg", "owner's.jpg"])
def test_output_is_independent_of_the_root(root, image):
    assert serialize_with_mask(None, root, image) == serialize_with_mask(None, "/data", image)


def test_serialization_ignores_renames_and_default_fields(monkeypatch):
    @dataclass
    class RenamedMask:
        weight: float = 1.0
        polygons: object = None

    monkeypatch.setitem(STORED_FORMATS, RenamedMask, ("CocoMask", (("segmentation", "polygons"),)))
    assert serialize_with_mask(RenamedMask(polygons=[[1]])) == serialize_with_mask(CocoMask([[1]]))
    assert "CocoMask(segmentation=[[1]], weight=2.0)" in serialize_with_mask(RenamedMask(2.0, [[1]]))


@dataclass(frozen=True)
class ChannelMask(FileMask):
    channel: int = 0


class ArrayMask:
    def __init__(self, values):
        self.values = values


def test_plugin_masks_are_serialized_by_content():
    assert "ChannelMask(path=Posix/1.tif'), channel=0)" in serialize_with_mask(ChannelMask(Path("/data/1.tif")))
    masks = [ArrayMask(np.zeros((100, 100), bool)) for _ in range(3)]
    masks[2].values[50, 50] = True
    first, equal, different = map(serialize_with_mask, masks)
    assert first == equal != different
