"""The output directory of ``gzoo predict`` and ``gzoo explain``."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from grounding_zoo.inference.results import Result
from grounding_zoo.inference.videos import AnnotatedVideo
from grounding_zoo.io.files import atomic_write
from grounding_zoo.io.images import PREDICTION_SUFFIX
from grounding_zoo.io.videos import VIDEO_PREDICTION_SUFFIX


class VisualizationWriter:
    """Write NAME.pred.png files. A name that an input or an earlier result has is numbered: NAME-2.pred.png.

    A video's frames go to NAME.pred.mp4, which is finished by the next file's result, or when the context exits.

    Args:
        directory: The output directory. It is created on the first write.
        input_paths: The files that the command reads.
    """

    def __init__(self, directory: Path, input_paths: Iterable[Path]) -> None:
        self.directory = directory
        self._input_ids = {_get_file_id(path) for path in input_paths} - {None}
        self._reserved_names: set[str] = set()
        self._videos: list[AnnotatedVideo] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._close_videos()

    def reserve_path(self, stem: str, suffix: str = PREDICTION_SUFFIX) -> Path:
        """Return an output path that is neither an input nor the result of an earlier call."""
        for index in count(1):
            path = self.directory / f"{stem if index == 1 else f'{stem}-{index}'}{suffix}"
            # File systems may ignore case.
            if path.name.lower() not in self._reserved_names and _get_file_id(path) not in self._input_ids:
                break
        self._reserved_names.add(path.name.lower())
        return path

    def save_result(self, result: Result) -> list[Path]:
        """Write each page of ``result``, and return the paths of new files. Page 2 is NAME.page2.pred.png."""
        paths = []
        if not result.frame:
            self._close_videos()
            paths = self._reserve_pages(result, PREDICTION_SUFFIX if result.frame is None else VIDEO_PREDICTION_SUFFIX)
        for page, path in enumerate(paths, 1):
            if result.frame is None:
                with atomic_write(path) as file:
                    result.draw(page).save(file, "PNG", compress_level=1)
            else:
                self._videos.append(AnnotatedVideo(path, page))
        for video in self._videos:
            video.add_frame(result)
        return paths

    def _reserve_pages(self, result: Result, suffix: str) -> list[Path]:
        first_path = self.reserve_path(Path(result.name or "image").stem, suffix)
        stem = first_path.name.removesuffix(suffix)
        return [
            first_path,
            *(self.reserve_path(f"{stem}.page{page}", suffix) for page in range(2, result.page_count + 1)),
        ]

    def _close_videos(self) -> None:
        while self._videos:
            self._videos.pop().close()


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Identify a file independently of links and of the spelling of its path. Return None if it does not exist."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
