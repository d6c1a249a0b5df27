"""16-bit files whose values have a lower bit depth."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from grounding_zoo import ZooError
from grounding_zoo.io.images import read_image


def write_rgb48_png(path, value):
    """Write a 2x2 PNG with 16 bits per channel, which Pillow cannot do."""
    header = struct.pack(">IIBBBBB", 2, 2, 16, 2, 0, 0, 0)
    rows = (b"\0" + struct.pack(">6H", *[value] * 6)) * 2
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)


def write_image(name, value):
    if name == "rgb.png":
        write_rgb48_png(Path(name), value)
    else:
        Image.fromarray(np.full((2, 2), value, np.uint16)).save(name)
    return Path(name)


NAMES = ["gray.png", "gray.tif", "gray.pgm", "rgb.png"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("value", "bit_depth"), [(255, 8), (256, 10), (1023, 10), (4095, 12), (16383, 14)])
def test_lower_bit_depth_is_named(name, value, bit_depth):
    with pytest.raises(ZooError, match=f"{name} is a 16-bit image with {bit_depth}-bit values"):
        read_image(write_image(name, value))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("value", "expected"), [(16384, 64), (65535, 255)])
def test_16_bit_values_are_scaled(name, value, expected):
    assert read_image(write_image(name, value)).getpixel((0, 0)) == (expected,) * 3


def test_predict_reports_the_bit_depth_before_loading_the_model(gzoo):
    assert "12-bit" in gzoo.expect_error("predict", "missing.pth", write_image("gray.png", 4095), "--text", "it")
