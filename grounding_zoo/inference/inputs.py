"""Validation and parsing of a user's prompts and images."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from grounding_zoo.errors import ZooError
from grounding_zoo.io.images import list_image_files, to_pil_image
from grounding_zoo.io.videos import VideoReader, is_video
from grounding_zoo.limits import check_prompts
from grounding_zoo.models.model import GroundingModel
from grounding_zoo.tasks import PromptInput, build_task
from grounding_zoo.tasks.base import SupportPairs
from grounding_zoo.utils.console import log_info

# Some containers only estimate their frame count from the duration.
MIN_DECODED_FRACTION = 0.9


def parse_prompts(model: GroundingModel, text: str | Sequence[str], support: SupportPairs) -> PromptInput:
    """Check a user's prompt against the input limits, and parse it for the model's task."""
    texts = [text] if isinstance(text, str) else list(text or ())
    check_prompts([string for string in texts if isinstance(string, str)], len(support))
    return build_task(model).parse_prompts(texts, support)


def is_image_collection(images: object) -> bool:
    if isinstance(images, str | Path):
        return Path(images).is_dir() or is_video(images)
    return images.ndim == 4 if isinstance(images, np.ndarray) else isinstance(images, list | tuple | Iterator)


class NamedImage(NamedTuple):
    """An image with its file name, if it has one. A video's frame also has its index and the frame rate."""

    image: Image.Image
    name: str | None
    frame: int | None = None
    fps: float | None = None


def iter_named_images(images: Any, on_error: Callable[[ZooError], None] | None) -> Iterator[NamedImage]:
    """Yield each image. A directory is expanded to its images, and a video to its frames."""
    is_path = isinstance(images, str | Path)
    if is_image_collection(images) and not is_video(images):
        for source in list_image_files([Path(images)]) if is_path else images:
            yield from iter_named_images(source, on_error)
        return
    try:
        if is_video(images):
            yield from _iter_frames(str(images))
        else:
            yield NamedImage(to_pil_image(images), str(images) if is_path else None)
    except ZooError as error:
        if on_error is None:
            raise
        on_error(error)


def _iter_frames(name: str) -> Iterator[NamedImage]:
    video = VideoReader(Path(name))
    frame_count = 0
    for frame_count, image in enumerate(video, 1):
        yield NamedImage(image, name, frame_count - 1, video.fps)
    if frame_count < MIN_DECODED_FRACTION * video.frame_count:
        log_info(f"{name} ends after {frame_count:,} of its {video.frame_count:,} frames, so it may be truncated.")
