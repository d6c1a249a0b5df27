"""Converts the strokes that a user paints on a support image to a mask."""

from collections.abc import Sequence
from typing import Literal, TypedDict

import numpy as np
from PIL import Image, ImageDraw


class Stroke(TypedDict):
    """One drag of the pointer. It is in normalized coordinates, so it applies to the image at any scale.

    Attributes:
        tool: "outline" fills the polygon of ``points``. The others follow ``points`` with a round brush.
        width: The brush's diameter as a fraction of the image's long side.
        points: (x, y) pairs as fractions of the image's width and height.
    """

    tool: Literal["brush", "eraser", "outline"]
    width: float
    points: Sequence[Sequence[float]]


def rasterize_strokes(strokes: Sequence[Stroke], size: tuple[int, int]) -> np.ndarray:
    """Return the (H, W) boolean mask of ``strokes``, in order, on an image whose ``size`` is (width, height)."""
    mask = Image.new("1", size)
    draw = ImageDraw.Draw(mask)
    for stroke in strokes:
        points = [(x * size[0], y * size[1]) for x, y in stroke["points"]]
        if stroke["tool"] == "outline":
            if len(points) > 2:
                draw.polygon(points, fill=1)
            continue
        fill = int(stroke["tool"] == "brush")
        diameter = max(1, round(stroke["width"] * max(size)))
        draw.line(points, fill, diameter)
        for point in points:  # round caps and joints
            draw.circle(point, diameter / 2, fill)
    return np.array(mask)
