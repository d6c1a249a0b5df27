"""Annotated videos."""

from collections.abc import Iterable
from pathlib import Path

from grounding_zoo.errors import ZooError
from grounding_zoo.inference.results import Result
from grounding_zoo.io.outputs import require_writable
from grounding_zoo.io.videos import DEFAULT_FPS, VideoWriter
from grounding_zoo.visualization.instances import LINE_HEIGHT


class AnnotatedVideo:
    """Draws one page of each frame's result into an .mp4 file. Call ``close`` to finish the file."""

    def __init__(self, path: Path, page: int = 1) -> None:
        self.path = path
        self.page = page
        self._writer: VideoWriter | None = None

    def add_frame(self, result: Result) -> None:
        image = result.draw(self.page)
        if self._writer is None:  # a later frame's caption may take one more line
            self._writer = VideoWriter(self.path, result.fps or DEFAULT_FPS, (image.width, image.height + LINE_HEIGHT))
        self._writer.write_frame(image)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def save_video(results: Iterable[Result], path: str | Path, page: int = 1) -> None:
    """Draw results as the frames of a video, without sound. If ``results`` raises, the finished frames are kept.

    Args:
        results: Those of ``Inferencer.stream`` for a video, which also give the frame rate.
        path: A new .mp4 file.
        page: As in ``Result.draw``.
    """
    path = Path(path)
    if path.suffix.lower() != ".mp4":
        raise ZooError(f"The video's path must end in .mp4, but is {path}.")
    require_writable(path)
    if path.exists():
        raise ZooError(f"{path} exists. Pass another path, or delete the file.")
    video = AnnotatedVideo(path, page)
    try:
        for result in results:
            video.add_frame(result)
    finally:
        video.close()
