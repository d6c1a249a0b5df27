"""The parser for mask images, and the pairing of images with masks in class directories."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from grounding_zoo import ZooError
from grounding_zoo.data.readers import ClassFolders, JSONLines
from grounding_zoo.structures.mask_files import ObjectMask, parse_object_mask, read_object_labels
from tests.helpers import make_random_image

SIZE = (64, 96)
BLACK, WHITE, RED, GREEN = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 255, 0)
TRANSPARENT = (0, 0, 0, 0)


def create_mask(top=10, left=20, bottom=50, right=60):
    mask = np.zeros(SIZE, bool)
    mask[top:bottom, left:right] = True
    return mask


def render_mask(mask, foreground=WHITE, background=BLACK):
    return Image.fromarray(np.where(mask[..., None], np.uint8(foreground), np.uint8(background)))


def save_and_read(image, name="mask.png"):
    image.save(name)
    return read_object_labels(Path(name))


MASK = create_mask()


@pytest.mark.parametrize("alpha", [1, 64, 127, 128, 255])
@pytest.mark.parametrize("color", [RED, BLACK, WHITE])
def test_translucent_object_is_read(color, alpha):
    np.testing.assert_array_equal(save_and_read(render_mask(MASK, (*color, alpha), TRANSPARENT)), MASK)


@given(
    st.tuples(st.integers(0, 30), st.integers(0, 40), st.integers(31, 60), st.integers(41, 70)),
    st.tuples(*[st.integers(0, 255)] * 3).filter(any),
    st.sampled_from(["RGB", "RGBA", "P"]),
)
def test_any_rectangle_in_any_color_is_read(bounds, color, mode):
    mask = create_mask(*bounds)
    image = render_mask(mask, color)
    image = image.quantize(2) if mode == "P" else image.convert(mode)
    np.testing.assert_array_equal(parse_object_mask(image, "mask"), mask)


@pytest.mark.parametrize("name", ["mask.png", "mask.jpg"])
@pytest.mark.parametrize("radius", [1, 3, 6])
def test_soft_edges_are_thresholded_at_half(name, radius):
    mask = create_mask(0, 0, 64, 40)
    labels = save_and_read(render_mask(mask).filter(ImageFilter.GaussianBlur(radius)), name)
    np.testing.assert_array_equal(labels, mask)


def test_cutout_is_read_from_alpha():
    image = make_random_image(*SIZE)
    image.putalpha(Image.fromarray(MASK))
    np.testing.assert_array_equal(save_and_read(image), MASK)


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_voc_border_is_void(mode):
    expected = np.where(MASK, 1, 255 * create_mask(7, 17, 53, 63)).astype(np.uint8)
    image = Image.fromarray(expected)
    if mode != "L":
        image.putpalette([0, 0, 0, 128, 0, 0] + [224, 224, 192] * 254)
    np.testing.assert_array_equal(save_and_read(image.convert(mode)), expected)


@pytest.mark.parametrize("name", ["mask.png", "mask.jpg", "mask.webp"])
@pytest.mark.parametrize(
    "image",
    [
        render_mask(MASK, RED, WHITE),
        Image.composite(render_mask(MASK, RED), render_mask(create_mask(10, 64, 50, 94), GREEN), Image.fromarray(MASK)),
    ],
    ids=["red on white", "red and green on black"],
)
def test_two_colors_are_rejected(image, name):
    with pytest.raises(ZooError, match=f"{name} has several colors"):
        save_and_read(image, name)


def test_bright_pixel_does_not_replace_a_dim_object():
    values = MASK * np.uint8(100)
    values[0, 0] = 255
    with pytest.raises(ZooError, match="has several colors"):
        save_and_read(Image.fromarray(values))


@pytest.mark.parametrize(
    ("mode", "name"), [("1", "mask.png"), ("L", "mask.png"), ("P", "mask.gif"), ("RGB", "mask.jpg")]
)
@pytest.mark.parametrize("bounds", [(10, 20, 50, 60), (10, 20, 64, 60), (0, 20, 64, 60), (0, 0, 40, 40)])
def test_black_on_white_is_rejected(bounds, mode, name):
    with pytest.raises(ZooError, match=f"{name} is white on .* of its border"):
        save_and_read(render_mask(create_mask(*bounds), BLACK, WHITE).convert(mode), name)


@pytest.mark.parametrize("color", [(1, 1, 1), RED])
def test_object_that_is_not_white_may_cover_the_border(color):
    np.testing.assert_array_equal(save_and_read(render_mask(~MASK, color)), ~MASK)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_photograph_is_rejected(mode):
    with pytest.raises(ZooError, match=r"mask\.png is a photograph"):
        save_and_read(make_random_image(*SIZE).convert(mode))


@pytest.mark.slow
def test_coco_photographs_are_rejected(fixture_directory):
    paths = sorted((fixture_directory / "data/coco/val2014").iterdir())
    assert len(paths) > 300
    for path in paths:
        with pytest.raises(ZooError, match="is a photograph"):
            read_object_labels(path)


@pytest.mark.parametrize("background", [np.nan, -1])
def test_background_other_than_zero_is_rejected(background):
    with pytest.raises(ZooError, match="background must be 0"):
        save_and_read(Image.fromarray(np.where(MASK, 1, background).astype(np.float32)), "mask.tif")


@pytest.mark.parametrize(("color", "message"), [(WHITE, "has no background"), (BLACK, "is empty")])
def test_uniform_mask_in_json_lines_is_rejected(tmp_path, color, message):
    Image.new("RGB", SIZE[::-1], color).save("mask.png")
    record = {"image": "a.jpg", "text": "it", "box": [1, 1, 9, 9], "mask": "mask.png"}
    Path("train.jsonl").write_text(json.dumps(record))
    (sample,) = JSONLines(tmp_path).read("train")
    with pytest.raises(ZooError, match=rf"mask\.png {message}"):
        sample.referents[0].mask(SIZE)


def write_files(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        (render_mask(MASK) if path.suffix == ".png" else make_random_image(*SIZE)).save(path)


def read_class_directories():
    """Return the paths of the images that were read, and the report of skipped records."""
    reader = ClassFolders(Path("data"))
    paths = [sample.image.as_posix() for sample in reader.read("train")]
    return paths, "\n".join(reader.format_skipped_records("train"))


@pytest.mark.parametrize(
    ("extra_files", "reported_names"),
    [
        (["cat/2.jpg", "cat/2.jpeg", "cat/2.png"], ["cat/2.jpg", "cat/2.jpeg"]),
        (["cat/2.png"], ["cat/2.png"]),
        (["cat/kitten/2.jpg", "cat/kitten/2.png"], ["cat/kitten"]),
        (["birds/owl/2.jpg", "birds/owl/2.png"], ["birds"]),
        (["dog/masks/2.png"], ["dog"]),
        (["dog/imgs/2.jpg", "dog/labels/2.png"], ["dog"]),
        (["../valid/dog/2.jpg", "../valid/dog/2.png"], ["valid"]),
    ],
)
def test_unpaired_files_are_reported(extra_files, reported_names):
    write_files(*(f"data/train/{name}" for name in ["cat/1.jpg", "cat/1.png", *extra_files]))
    paths, report = read_class_directories()
    assert paths == ["data/train/cat/1.jpg"]
    assert all(name in report for name in reported_names), report


def test_files_beside_the_images_directory_are_reported():
    write_files("data/cat/images/1.jpg", "data/cat/masks/1.png")
    assert read_class_directories() == (["data/cat/images/1.jpg"], "")
    write_files("data/cat/2.jpg", "data/cat/images/more/3.jpg", "data/cat/masks/extra/4.png")
    paths, report = read_class_directories()
    assert paths == ["data/cat/images/1.jpg"]
    assert all(name in report for name in ("cat/2.jpg", "images/more", "masks/extra")), report


def test_two_masks_for_one_image_are_rejected():
    write_files("data/cat/images/1.jpg", "data/cat/masks/1.png", "data/cat/masks/1_mask.png")
    with pytest.raises(ZooError, match=r"several masks: 1\.png, 1_mask\.png"):
        read_class_directories()


def test_all_white_mask_is_skipped_and_reported():
    write_files("data/cat/1.jpg", "data/cat/1.png", "data/cat/2.jpg")
    Image.new("RGB", SIZE[::-1], WHITE).save("data/cat/2.png")
    paths, report = read_class_directories()
    assert paths == ["data/cat/1.jpg"]
    assert "no background" in report and "cat/2.png" in report
    np.testing.assert_array_equal(ObjectMask(Path("data/cat/1.png")).decode(SIZE), MASK)


def test_all_invalid_masks_are_named_in_one_error():
    write_files("data/cat/1.jpg", "data/cat/2.jpg")
    make_random_image(*SIZE).save("data/cat/1.png")
    render_mask(~MASK).save("data/cat/2.png")
    with pytest.raises(ZooError, match=r"(?s)2 of 2 masks.*1\.png is a photograph.*2\.png is white"):
        read_class_directories()
