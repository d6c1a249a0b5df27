"""Masks stored as images: maps of class ids, and the one parser for an object's mask.

``parse_object_mask`` applies these rules in order. An image that violates one raises ``ZooError``.

1. Transparent pixels are background. If the others are all black, or have many colors (a cutout), alpha is the mask.
2. The background is black. In a palette image without black, it is index 0.
3. A photograph is not a mask.
4. Beside the background, one color fills regions. PASCAL VOC's void border may surround them.
5. The object is the pixels above half of the maximum intensity, which resolves soft edges and compression noise.
6. A white object may not cover most of the image border, since a black object on white looks the same.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from grounding_zoo.errors import ZooError
from grounding_zoo.io.images import open_image
from grounding_zoo.structures.masks import IGNORE_INDEX, FileMask, require_mask_size

VOC_VOID_COLOR = (224, 224, 192)
LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
MAX_LABEL_COUNT = 32
"""An image with more distinct colors has soft edges or noise, so its colors are not compared exactly."""
MIN_LOSSY_INTENSITY = 32
MIN_WHITE_INTENSITY = 200
MAX_BORDER_FRACTION = 2 / 3
NOISE_TOLERANCE = 1 / 8
"""As a fraction of the maximum intensity."""
MAX_MIDTONE_INTENSITY = 5 / 8
"""As a fraction of the maximum intensity. Compression overshoots at edges, so an object can be well below that."""
# A photograph exceeds both limits. The minimum over 393 COCO images is 0.01 extrema per pixel.
MAX_EXTREMA_PER_PIXEL = 0.008
MAX_EXTREMA_PER_MIDTONE = 0.1
REGION_STRIDE = 4
"""Among soft edges or noise, a region is uniform at this stride, so that a step of a gradient is not one."""
EXPECTED_FORMAT = "Save it as a PNG with the object in one color, on black."


def read_ids(path: Path) -> np.ndarray:
    """Read a palette image's indices, or a grayscale image's values, as an (H, W) array."""
    with open_image(path) as image:
        if len(image.getbands()) > 1:
            raise ZooError(f"{path} is a color image ({image.mode}), but class ids need a grayscale or palette image.")
        return np.asarray(image)


def read_object_labels(path: Path) -> np.ndarray:
    """Read a mask file with ``parse_object_mask``."""
    with open_image(path) as image:
        return parse_object_mask(image, str(path))


def parse_object_mask(image: Image.Image, name: str) -> np.ndarray:
    """Convert one object's mask to labels, by the rules in the module docstring.

    Args:
        image: The mask, in any mode. Its EXIF orientation is applied.
        name: The mask's name in error messages.

    Returns:
        An (H, W) uint8 array with 1 on the object, ``IGNORE_INDEX`` on a void border and 0 elsewhere. It may be
        uniform: see ``check_object_labels``.
    """
    is_lossy = image.format in LOSSY_FORMATS
    image = ImageOps.exif_transpose(image)
    colors = _get_colors(image, name)
    indices = np.asarray(image) if image.mode == "P" else None

    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        if alpha.min() == 0:
            return _parse_transparent_mask(colors, alpha, indices, name, is_lossy)

    labels = _parse_colors(colors, indices, name, is_lossy)
    _check_polarity(labels == 1, colors, name)
    return labels


def check_object_labels(labels: np.ndarray, name: object) -> None:
    """Raise ``ZooError`` if the labels of the mask ``name`` have no object, or nothing else."""
    is_object = labels == 1
    if not is_object.any():
        raise ZooError(f"The mask {name} is empty. {EXPECTED_FORMAT}")
    if is_object.all():
        raise ZooError(f"The mask {name} has no background. {EXPECTED_FORMAT}")


def _get_colors(image: Image.Image, name: str) -> np.ndarray:
    """Return (C, H, W) values, with C = 1 for grayscale and C = 3 otherwise."""
    if image.mode == "1":
        return np.asarray(image.convert("L"))[None]
    if image.mode == "P" or len(image.getbands()) > 1:
        return np.stack([np.asarray(band) for band in image.convert("RGB").split()])
    values = np.asarray(image)
    if not np.isfinite(values).all() or values.min() < -float(values.max()) / 2:
        raise ZooError(f"The mask {name} has values from {values.min()} to {values.max()}. Its background must be 0.")
    return values[None]


def _parse_transparent_mask(
    colors: np.ndarray, alpha: np.ndarray, indices: np.ndarray | None, name: str, is_lossy: bool
) -> np.ndarray:
    """Apply rule 1. The threshold is relative to the maximum alpha, so a translucent object is visible."""
    is_visible = alpha > alpha.max() / 2
    color_keys = _get_color_keys(colors)[alpha > 0]
    if len(np.unique(color_keys)) > MAX_LABEL_COUNT:
        if _get_border_fraction(is_visible) > MAX_BORDER_FRACTION:
            raise _create_photograph_error(name)
    elif color_keys.any():
        return _parse_colors(colors * is_visible, indices, name, is_lossy)
    return is_visible.astype(np.uint8)


def _parse_colors(colors: np.ndarray, indices: np.ndarray | None, name: str, is_lossy: bool) -> np.ndarray:
    """Apply rules 2 to 5 to (C, H, W) ``colors`` and, for a palette image, its (H, W) ``indices``."""
    intensity = colors.max(0)
    keys = _get_color_keys(colors) if indices is None else indices
    if is_lossy or len(np.unique(keys)) > MAX_LABEL_COUNT:
        _check_continuous_mask(colors, name, is_lossy)
        return (intensity > intensity.max() / 2).astype(np.uint8)

    if indices is not None:
        # Editors reorder palettes, so black takes precedence over index 0.
        intensity = intensity > 0 if intensity.min() == 0 < intensity.max() else indices > 0
        is_void = intensity & (indices == IGNORE_INDEX)
    elif len(colors) == 3:
        is_void = keys == _get_color_keys(np.array(VOC_VOID_COLOR))
    else:
        is_void = (keys == IGNORE_INDEX) & (keys.max(where=keys != IGNORE_INDEX, initial=0) <= MAX_LABEL_COUNT)

    in_region = _find_region_interiors(keys) & (intensity != 0) & ~is_void
    if not in_region.any():  # With no other region, the void value is the object's.
        return (intensity > intensity.max() / 2).astype(np.uint8)
    is_object = intensity > intensity[~is_void].max() / 2
    if len(np.unique(keys[in_region])) > 1 or not is_object[in_region].all():
        raise _create_multiple_colors_error(name)
    return np.where(is_void, IGNORE_INDEX, is_object).astype(np.uint8)


def _check_continuous_mask(colors: np.ndarray, name: str, is_lossy: bool) -> None:
    """Apply rules 3 and 4 to (C, H, W) ``colors`` with soft edges or compression noise."""
    intensity = colors.max(0)
    max_intensity = float(intensity.max())
    if is_lossy and 0 < max_intensity < MIN_LOSSY_INTENSITY:
        raise ZooError(f"The mask {name} has values too close to 0 to survive its lossy format. Save it as a PNG.")
    if _is_photograph(intensity):
        raise _create_photograph_error(name)

    tolerance = NOISE_TOLERANCE * max_intensity
    sampled = colors[:, ::REGION_STRIDE, ::REGION_STRIDE]
    in_region = _find_region_interiors(_get_color_keys(sampled)) & (sampled.max(0) > tolerance)
    region_colors = sampled[:, in_region]
    if in_region.any() and (
        np.ptp(region_colors, axis=1).max() > 2 * tolerance or region_colors.max(0).min() <= max_intensity / 2
    ):
        raise _create_multiple_colors_error(name)


def _is_photograph(intensity: np.ndarray) -> bool:
    """Detect texture: local extrema among the midtones that do not touch the background.

    A mask has few of them. Its blurred edges are monotonic, and its compression noise touches the background.
    """
    max_intensity = float(intensity.max())
    center, neighbors = intensity[1:-1, 1:-1], _get_neighbors(intensity)
    neighbor_min, neighbor_max = np.minimum.reduce(neighbors), np.maximum.reduce(neighbors)
    is_midtone = np.minimum(center, neighbor_min) > NOISE_TOLERANCE * max_intensity
    is_midtone &= center < MAX_MIDTONE_INTENSITY * max_intensity
    extremum_count = np.count_nonzero(is_midtone & ((center <= neighbor_min) | (center >= neighbor_max)))
    max_count = max(MAX_EXTREMA_PER_PIXEL * intensity.size, MAX_EXTREMA_PER_MIDTONE * np.count_nonzero(is_midtone))
    return bool(extremum_count > max_count)


def _check_polarity(is_object: np.ndarray, colors: np.ndarray, name: str) -> None:
    """Apply rule 6. A uniform mask is left to ``check_object_labels``."""
    border_fraction = _get_border_fraction(is_object)
    if border_fraction <= MAX_BORDER_FRACTION or is_object.all():
        return
    if np.median(colors.min(0)[is_object]) >= MIN_WHITE_INTENSITY:
        raise ZooError(
            f"The mask {name} is white on {border_fraction:.0%} of its border, so white may be the background. "
            "If the object is not the white part, save it as white on black. "
            "If it is, save it with the values 0 and 1, or in another color."
        )


def _get_color_keys(colors: np.ndarray) -> np.ndarray:
    """Reduce (C, ...) colors to one number each, which is 0 for black."""
    if len(colors) == 1:
        return colors[0]
    red, green, blue = colors.astype(np.int32)
    return red << 16 | green << 8 | blue


def _get_neighbors(values: np.ndarray) -> list[np.ndarray]:
    """Return the four neighbors of each pixel of ``values[1:-1, 1:-1]``."""
    return [values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:]]


def _find_region_interiors(keys: np.ndarray) -> np.ndarray:
    """Flag the pixels that equal their four neighbors. Edges and isolated pixels have none."""
    is_interior = np.zeros(keys.shape, bool)
    is_interior[1:-1, 1:-1] = np.logical_and.reduce([keys[1:-1, 1:-1] == neighbor for neighbor in _get_neighbors(keys)])
    return is_interior


def _get_border_fraction(mask: np.ndarray) -> float:
    return float(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean())


def _create_photograph_error(name: str) -> ZooError:
    return ZooError(
        f"The mask {name} is a photograph, or has a background that is not black. "
        f"Check that the image and its mask are not swapped. {EXPECTED_FORMAT}"
    )


def _create_multiple_colors_error(name: str) -> ZooError:
    return ZooError(
        f"The mask {name} has several colors or values other than black, so it is not clear which is the object. "
        f"{EXPECTED_FORMAT}"
    )


@dataclass(frozen=True, slots=True)
class IdMask(FileMask):
    """The pixels with one value in a grayscale or palette image.

    Attributes:
        id: The gray value or palette index.
    """

    id: int

    def decode(self, size: tuple[int, int]) -> np.ndarray:
        return require_mask_size(read_ids(self.path), size, self.path) == self.id


@dataclass(frozen=True, slots=True)
class ObjectMask(FileMask):
    """A mask file that ``parse_object_mask`` reads.

    Attributes:
        label: 1 selects the object, and ``IGNORE_INDEX`` its void border.
    """

    label: int = 1

    def decode(self, size: tuple[int, int]) -> np.ndarray:
        labels = require_mask_size(read_object_labels(self.path), size, self.path)
        check_object_labels(labels, self.path)
        return labels == self.label
