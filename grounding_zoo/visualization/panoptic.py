"""Visualization of panoptic segments, labeled with their class names."""

import colorsys

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from grounding_zoo.structures.panoptic import Panoptic, Segment
from grounding_zoo.visualization.instances import PALETTE, get_font, resize_for_display

Rectangle = tuple[float, float, float, float]
# The stride in pixels of the search for a label's position.
LABEL_STRIDE = 4
PADDING = 3
HUE_STEP = 0.381966  # The golden angle as a fraction of the hue circle. Adjacent ids get distant hues.


def draw_panoptic(image: Image.Image, panoptic: Panoptic) -> Image.Image:
    """Draw segments with a fixed color per stuff class and a color per thing instance. Void is not colored."""
    background = resize_for_display(image)
    ids = np.asarray(Image.fromarray(panoptic.ids).resize(background.size, Image.Resampling.NEAREST))
    colors = np.array(
        [(0, 0, 0), *(_get_color(index, segment) for index, segment in enumerate(panoptic.segments))], np.uint8
    )
    pixels = np.where(ids[..., None] > 0, 0.45 * np.asarray(background) + 0.55 * colors[ids], np.asarray(background))
    pixels[_find_borders(ids)] = 255
    overlay = Image.fromarray(pixels.astype(np.uint8))
    draw = ImageDraw.Draw(overlay)
    label_boxes: list[Rectangle] = []
    anchors = _find_label_anchors(ids[::LABEL_STRIDE, ::LABEL_STRIDE], len(panoptic.segments))
    areas = np.bincount(ids.ravel(), minlength=len(colors))[1:]
    for index in np.argsort(areas).tolist():  # Smallest first: a large segment has more room for its label.
        category, _, score = panoptic.segments[index]
        text = category.name + ("" if score is None else f" {score:.2f}")
        x, y = anchors[index] or _compute_centroid(panoptic.ids == index + 1, overlay.size)
        size = get_font().getlength(text) + 2 * PADDING, get_font().size + 2 * PADDING
        box = _find_label_box((x, y), size, overlay.size, label_boxes)
        label_boxes.append(box)
        draw.line((x, y, (box[0] + box[2]) / 2, (box[1] + box[3]) / 2), "white", 2)
        draw.ellipse((x - 2, y - 2, x + 2, y + 2), "white")
        draw.rectangle(box, tuple(colors[index + 1].tolist()))
        draw.text((box[0] + PADDING, (box[1] + box[3]) / 2), text, "white", get_font(), anchor="lm")
    return overlay


def _get_color(index: int, segment: Segment) -> tuple[float, ...]:
    """Return a palette color for a thing, and a less saturated color for stuff."""
    if segment.category.is_thing:
        return ImageColor.getrgb(PALETTE[index % len(PALETTE)])
    return tuple(255 * channel for channel in colorsys.hsv_to_rgb(segment.category.id * HUE_STEP % 1, 0.45, 0.55))


def _find_borders(ids: np.ndarray) -> np.ndarray:
    return (np.diff(ids, axis=0, prepend=ids[:1]) != 0) | (np.diff(ids, axis=1, prepend=ids[:, :1]) != 0)


def _find_label_anchors(ids: np.ndarray, segment_count: int) -> list[tuple[float, float] | None]:
    """Return each segment's point farthest from any border, or None if subsampling removed the segment."""
    from scipy import ndimage

    distances = ndimage.distance_transform_edt(np.pad(~_find_borders(ids), 1))[1:-1, 1:-1]
    points = ndimage.maximum_position(distances, ids, range(1, segment_count + 1)) if segment_count else ()
    return [
        (x * LABEL_STRIDE, y * LABEL_STRIDE) if ids[y, x] == segment_id else None
        for segment_id, (y, x) in enumerate(points, 1)
    ]


def _compute_centroid(mask: np.ndarray, size: tuple[int, int]) -> tuple[float, float]:
    y, x = np.argwhere(mask).mean(0)
    return x * size[0] / mask.shape[1], y * size[1] / mask.shape[0]


def _find_label_box(
    point: tuple[float, float], size: tuple[float, float], bounds: tuple[int, int], label_boxes: list[Rectangle]
) -> Rectangle:
    """Return the rectangle within ``bounds`` that is nearest to ``point`` and, if possible, overlaps no other."""
    lefts, tops = np.meshgrid(
        *(np.arange(0, max(b - s, 0) + 1, LABEL_STRIDE) for b, s in zip(bounds, size, strict=True))
    )
    cost = np.hypot(lefts + size[0] / 2 - point[0], tops + size[1] / 2 - point[1])
    for x1, y1, x2, y2 in label_boxes:
        cost += 1e6 * ((lefts <= x2) & (lefts + size[0] >= x1) & (tops <= y2) & (tops + size[1] >= y1))
    left, top = float(lefts.flat[cost.argmin()]), float(tops.flat[cost.argmin()])
    return left, top, left + size[0], top + size[1]
