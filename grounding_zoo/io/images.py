"""Reads images of any common format and mode as upright 8-bit RGB."""

import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from grounding_zoo.errors import ZooError, summarize_exception
from grounding_zoo.io.files import make_read_error
from grounding_zoo.io.videos import VideoReader, is_video
from grounding_zoo.limits import check_pixels, make_size_limit_error

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
)
PREDICTION_SUFFIX, ERROR_ANALYSIS_SUFFIX, GROUND_TRUTH_SUFFIX = OUTPUT_SUFFIXES = (
    ".pred.png",
    ".shown.png",
    ".truth.png",
)
BIT_DEPTHS = (8, 10, 12, 14)
"""Sensor bit depths that are stored unscaled in 16-bit files."""
TIFF_BITS_PER_SAMPLE = 258


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image without converting it. A decoding error within the block becomes a ``ZooError``."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # check_pixels has a lower limit
            image = Image.open(path)
        with image:
            if image.format == "EPS":  # with any suffix; Pillow would run Ghostscript on it
                raise ZooError(f"{path} is PostScript, which is a program. Save it as a PNG.")
            check_pixels(*image.size, path)
            yield image
    except ZooError:
        raise
    except Image.DecompressionBombError:
        raise make_size_limit_error(f"{path} has too many pixels") from None
    except Image.UnidentifiedImageError:
        raise make_read_error(path, "an image", "its format is not recognized") from None
    except (OSError, SyntaxError, LookupError, ValueError, TypeError, struct.error, ImageCms.PyCMSError) as error:
        raise make_read_error(path, "an image", summarize_exception(error)) from None


def read_image(path: Path) -> Image.Image:
    with open_image(path) as image:
        return convert_to_rgb(image, path)


def convert_to_rgb(image: Image.Image, name: object = "The image") -> Image.Image:
    """Apply the EXIF rotation and convert as a viewer would: transparent areas become white."""
    check_pixels(*image.size, name)
    has_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    if has_16_bits:
        _check_bit_depth(int(np.asarray(image).max()), name)
    elif _has_16_bit_channels(image):
        # Pillow keeps only the high byte of each channel.
        _check_bit_depth(int(np.asarray(image)[..., :3].max()) << 8 | 0xFF, name)
    image = ImageOps.exif_transpose(image)
    if has_16_bits:  # convert() would clip everything above 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F") and not ((values := np.asarray(image)).min() >= 0 and 1 < values.max() <= 255):
        raise ZooError(f"{name} has 32-bit values whose range is not 0 to 255. Save it with 8 or 16 bits.")
    elif image.mode == "CMYK" and (icc_profile := image.info.get("icc_profile")):
        image = ImageCms.buildTransform(BytesIO(icc_profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(
            image
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _has_16_bit_channels(image: Image.Image) -> bool:
    """Detect a 16-bit color file, which Pillow opens in an 8-bit mode. A PNG shows it only until it is loaded."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2.get(TIFF_BITS_PER_SAMPLE, ())
    return isinstance(image, PngImageFile) and any(str(tile.args).endswith(";16B") for tile in image.tile)


def _check_bit_depth(max_value: int, name: object) -> None:
    """Reject a 16-bit image that would be nearly black in 8 bits. The file does not say how to scale it."""
    bit_depth = next((depth for depth in BIT_DEPTHS if 0 < max_value < 2**depth), None)
    if bit_depth is not None:
        raise ZooError(
            f"{name} is a 16-bit image with {bit_depth}-bit values (none above {2**bit_depth - 1:,}), so it would be "
            f"nearly black. Multiply its values by {2 ** (16 - bit_depth)}, or save it with 8 bits."
        )


def list_image_files(paths: Sequence[Path]) -> list[Path]:
    """Expand each directory in ``paths`` to its images, skipping hidden files and the visualizations of ``gzoo``."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        image_files = [file for file in sorted(path.iterdir()) if file.suffix.lower() in IMAGE_SUFFIXES]
        image_files = [
            file for file in image_files if not (file.name.startswith(".") or file.name.endswith(OUTPUT_SUFFIXES))
        ]
        if not image_files:
            raise ZooError(f"The directory {path} contains no images.")
        files += image_files
    return files


def require_one_image(files: Sequence[Path]) -> None:
    """Raise ``ZooError`` unless at least one of ``files``, which are images or videos, can be read."""
    failures = []
    for file in files:
        try:
            VideoReader(file) if is_video(file) else read_image(file)
        except ZooError as error:
            failures.append(str(error))
        else:
            return
    raise make_unreadable_images_error(failures, len(files))


def make_unreadable_images_error(failures: Sequence[str], image_count: int) -> ZooError:
    summary = [f"{len(failures)} of {image_count} images could not be read:"] if image_count > 1 else []
    return ZooError("\n  ".join([*summary, *failures]))


ImageLike = str | Path | Image.Image | np.ndarray


def to_pil_image(image: ImageLike) -> Image.Image:
    """Convert a path, a PIL image or a uint8 array of shape (H, W), (H, W, 3) or (H, W, 4) to RGB."""
    if isinstance(image, str | Path):
        return read_image(Path(image))
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)) or not image.size:
            raise ZooError(f"An image array must be (H, W, 3) uint8 RGB, not {image.shape} {image.dtype}.")
        check_pixels(image.shape[1], image.shape[0], "The image")
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise ZooError(f"An image must be a file, PIL image or array, not a {type(image).__name__}.")
    try:
        return convert_to_rgb(image)
    except OSError as error:  # Pillow decodes on first use
        raise ZooError(f"Cannot read the image: {summarize_exception(error)}.") from None
