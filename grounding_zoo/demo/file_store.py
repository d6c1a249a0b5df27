"""The temporary files of a running demo: input images, their previews, and downloads."""

import shutil
from collections import deque
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from urllib.parse import quote
from uuid import uuid4

from PIL import Image

from grounding_zoo.errors import ZooError
from grounding_zoo.io.images import read_image

PREVIEW_LONG_SIDE = 768
MAX_RESULT_DIRECTORIES = 32


def get_file_url(path: Path) -> str:
    """Return the URL at which Gradio serves a file of a ``FileStore``."""
    return f"gradio_api/file={quote(str(path))}"


class FileStore:
    """Keeps files in ``directory``. The page refers to an input image by a random id, and never by a path."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._image_paths: dict[str, Path] = {}
        self._result_directories: deque[Path] = deque()

    def add_image(self, path: Path) -> dict[str, Any]:
        """Copy an image file, and return its id, its name and the URL of a preview that any browser can display."""
        try:
            preview = read_image(path)
        except ZooError as error:
            raise ZooError(str(error).replace(str(path), path.name)) from None
        image_id = uuid4().hex
        self._image_paths[image_id] = Path(shutil.copyfile(path, self.directory / image_id))
        preview_path = self.directory / f"{image_id}.jpg"
        preview.thumbnail((PREVIEW_LONG_SIDE, PREVIEW_LONG_SIDE))
        preview.save(preview_path, quality=92)
        return {"id": image_id, "name": path.name, "url": get_file_url(preview_path)}

    def read_image(self, image_id: str) -> Image.Image:
        if image_id not in self._image_paths:
            raise ZooError("The demo has restarted since this image was chosen. Reload the page.")
        return read_image(self._image_paths[image_id])

    def create_result_directory(self) -> Path:
        """Return a new directory, and delete the oldest if there are more than ``MAX_RESULT_DIRECTORIES``."""
        directory = Path(mkdtemp(dir=self.directory))
        self._result_directories.append(directory)
        if len(self._result_directories) > MAX_RESULT_DIRECTORIES:
            shutil.rmtree(self._result_directories.popleft(), ignore_errors=True)
        return directory
