"""Panoptic id maps in each PNG mode, splits without segments, and categories that share a name."""

import numpy as np
import pytest
from PIL import Image

from grounding_zoo import ZooError
from grounding_zoo.structures.masks import PanopticMask
from tests.data import annotation_files as files
from tests.data.annotation_files import SIZE

IS_SEGMENT = np.tri(*SIZE, dtype=bool)


def make_id_map(mode, value, palette=None):
    image = Image.new(mode, SIZE[::-1])
    image.paste(Image.new(mode, image.size, value), mask=Image.fromarray(IS_SEGMENT))
    if palette:
        image.putpalette(palette)
    return image


def decode_split():
    (sample,) = files.make_source("COCOPanoptic").read("val")
    return sample.segmentation.decode(SIZE)


@pytest.mark.parametrize(
    ("id_map", "segment_id"),
    [
        (make_id_map("RGB", (7, 1, 0)), 263),
        (make_id_map("RGBA", (7, 1, 0, 255)), 263),
        (make_id_map("L", 7), 7),
        (make_id_map("L", 7), 0x070707),
        (make_id_map("LA", (7, 255)), 7),
        (make_id_map("1", 1), 1),
        (Image.fromarray(IS_SEGMENT.astype(np.uint16) * 26001), 26001),
        (make_id_map("P", 1, [0, 0, 0, 7, 1, 0]), 263),
        (make_id_map("P", 1, [9, 9, 9, 128, 0, 0]), 1),
    ],
)
def test_id_map_modes(tmp_path, id_map, segment_id):
    files.write_panoptic(id_map, {segment_id: 1})
    np.testing.assert_array_equal(decode_split().ids, IS_SEGMENT)
    mask = PanopticMask(tmp_path / "annotations/panoptic_val2017/0.png", segment_id)
    np.testing.assert_array_equal(mask.decode(SIZE), IS_SEGMENT)


@pytest.mark.parametrize(
    ("mode", "image_format", "message"), [("L", "PNG", "mode L"), ("RGB", "JPEG", "JPEG"), ("F", "TIFF", "mode F")]
)
def test_unusable_id_map_is_rejected_for_its_mode(mode, image_format, message):
    files.write_panoptic(make_id_map(mode, 7), {263: 1}, image_format=image_format)
    with pytest.raises(ZooError, match=message):
        decode_split()


def test_absent_segment_is_not_an_empty_mask(tmp_path):
    make_id_map("RGB", (7, 0, 0)).save("ids.png")
    with pytest.raises(ZooError, match=r"lacks segments.*: 8"):
        PanopticMask(tmp_path / "ids.png", 8).decode(SIZE)


def test_split_without_segments_is_rejected():
    files.write_panoptic(make_id_map("RGB", 0), {})
    with pytest.raises(ZooError, match="has no segment"):
        decode_split()
    Image.new("I;16", (4, 4), 3).save(files.create_parent("gtFine/val/ulm/ulm_0_gtFine_instanceIds.png"))
    with pytest.raises(ZooError, match=r"No id map .* has a segment"):
        files.make_source("Cityscapes").read("val")


def test_categories_with_one_name_are_one_class():
    ids = np.repeat(np.arange(1, 5, dtype=np.uint8), 25)[None].repeat(80, 0)
    categories = [("tile", 1), ("tile", 1), ("floor", 0), ("floor", 0)]
    files.write_panoptic(Image.fromarray(ids), {1: 2, 2: 2, 3: 3, 4: 4}, categories)
    assert files.make_source("COCOPanoptic").categories("val") == [(2, "tile", True), (3, "floor", False)]
    panoptic = decode_split()
    assert [segment.category.name for segment in panoptic.segments] == ["tile", "tile", "floor"]
    np.testing.assert_array_equal(panoptic.ids, ids.clip(max=3))
