"""COCO-style masks in the forms that labeling tools write, through every reader that has them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco

from grounding_zoo import ZooError
from grounding_zoo.data.readers.coco_masks import parse_coco_mask
from grounding_zoo.structures.masks import CocoMask
from tests.data import annotation_files as files
from tests.data.annotation_files import POLYGON, SIZE

POINTS = [[10, 20], [95, 20], [95, 60], [10, 60]]
FORMS = {
    "coco": [POLYGON],
    "flat": POLYGON,
    "strings": [list(map(str, POLYGON))],
    "pairs": POINTS,
    "nested_pairs": [POINTS],
    "opencv": [[[point] for point in POINTS]],
    "objects": [{"x": x, "y": y} for x, y in POINTS],
    "labelme": {"points": POINTS, "shape_type": "polygon"},
    "labelme_rectangle": {"points": [[95, 60], [10, 20]], "shape_type": "rectangle"},
    "via": {"name": "polygon", "all_points_x": POLYGON[::2], "all_points_y": POLYGON[1::2]},
    "via_rectangle": {"name": "rect", "x": 10, "y": 20, "width": 85, "height": 40},
    "supervisely": {"geometryType": "polygon", "points": {"exterior": POINTS, "interior": []}},
    "geojson": {"type": "MultiPolygon", "coordinates": [[[*POINTS, POINTS[0]]]]},
    "rectangle": [[10, 20, 95, 60]],
    "rectangle_pairs": [[10, 20], [95, 60]],
    "copied_bbox": [[10, 20, 85, 40]],
}
READERS = ["JSONLines", "Refer", "COCOTasks", "COCO20i", "COCOPanoptic"]


def read_mask(reader, segmentation):
    content = files.make_coco([{"segmentation": segmentation}])
    files.write_jsonl("val", [{"mask": segmentation}])
    files.write_refer(content, [{}])
    files.write_json("task_1_val.json", content)
    files.write_json("annotations/instances_val2017.json", content)
    files.write_panoptic(Image.new("RGB", SIZE[::-1], (1, 0, 0)), {1: 1})
    (sample,) = files.make_source(files.REFER if reader == "Refer" else reader).read("val")
    return sample.segmentation.listed[0].mask.decode(SIZE) if sample.segmentation else sample.referents[0].mask(SIZE)


@pytest.mark.parametrize("reader", READERS)
def test_every_polygon_form_gives_3400_pixels(reader):
    expected = np.zeros(SIZE, bool)
    expected[20:60, 10:95] = True
    for name, segmentation in FORMS.items():
        np.testing.assert_array_equal(read_mask(reader, segmentation), expected, name)


@pytest.mark.parametrize("reader", READERS)
def test_normalized_polygon_is_rejected(reader):
    for segmentation in ([[0.1, 0.25, 0.95, 0.25, 1.001, 0.75]], [[0.1, 0.25], [0.95, 0.25], [0.95, 0.75]]):
        with pytest.raises(ZooError, match="polygon is normalized to 0-1"):
            read_mask(reader, segmentation)


def test_normalized_bbox_is_rejected():
    files.write_refer(files.make_coco([{"bbox": [0.1, 0.25, 0.85, 0.5]}]), [{}])
    with pytest.raises(ZooError, match=r"box .* is normalized to 0-1"):
        files.make_source(files.REFER).read("val")


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ({"points": [[50, 40], [60, 40]], "shape_type": "circle"}, "shape type 'circle'"),
        ({"points": POINTS, "polygonlabels": ["tile"]}, "percent"),
        ("10,20;95,20;95,60", "not a polygon or an RLE"),
    ],
)
def test_unsupported_form_is_named(segmentation, message):
    with pytest.raises(ValueError, match=message):
        parse_coco_mask(segmentation)


@pytest.mark.parametrize("segmentation", [None, [], [[]], {}, [[0] * 6], [[5, 5]], [[5, 5, 5, 9]]])
def test_value_without_area_is_no_mask(segmentation):
    assert parse_coco_mask(segmentation) is None


def test_standard_values_are_stored_unchanged():
    rle = {"size": [1, 2], "counts": [1, 1]}
    for segmentation in ([POLYGON], [[1.5, *POLYGON[1:]], [3, 3, 4, 4], []], rle, [rle, rle]):
        assert repr(parse_coco_mask(segmentation).segmentation) == repr(segmentation)


def test_holes_are_subtracted():
    holes = [[[20, 30], [30, 30], [30, 40], [20, 40]], [[70, 45], [80, 45], [80, 50], [70, 50]]]
    assert parse_coco_mask({"type": "Polygon", "coordinates": [POINTS, *holes]}).decode(SIZE).sum() == 3400 - 100 - 50


def test_unparsed_point_pairs_do_not_decode_as_empty():
    with pytest.raises(ZooError, match="parse_coco_mask"):
        CocoMask(POINTS).decode(SIZE)


@given(st.lists(st.lists(st.tuples(st.floats(2, 99), st.floats(2, 79)), min_size=3, max_size=8), min_size=1))
def test_point_pairs_match_pycocotools(polygons):
    flat_polygons = [np.ravel(polygon).tolist() for polygon in polygons]
    expected = coco.decode(coco.merge(coco.frPyObjects(flat_polygons, *SIZE)))
    np.testing.assert_array_equal(parse_coco_mask(polygons).decode(SIZE), expected)
