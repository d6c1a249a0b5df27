"""Checks on a command's output paths. They run before the work starts, and modify nothing."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from grounding_zoo.errors import ZooError


def require_writable_directory(directory: Path) -> None:
    """Raise ``ZooError`` unless files can be created in ``directory``, which need not exist yet."""
    ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir():
        raise ZooError(f"Cannot write to {directory}: {ancestor} is not a directory.")
    try:
        # Permission bits do not show a read-only or virtual file system.
        with TemporaryFile(dir=ancestor):
            pass
    except OSError as error:
        raise ZooError(f"Cannot write to {directory}: {error.strerror}.") from None


def require_writable(path: Path) -> None:
    """Raise ``ZooError`` unless a file can be created or replaced at ``path``."""
    if path.is_dir():
        raise ZooError(f"Cannot write {path}: it is a directory.")
    require_writable_directory(path.parent)


def check_json_output(path: Path | None, is_previous_output: Callable[[Any], bool]) -> None:
    """Reject a ``--json`` path that is not writable, or that holds anything but the same command's output.

    Args:
        path: The output file. If None, nothing is checked.
        is_previous_output: Whether an existing file's parsed content has the format that the command writes.
            Annotations, configs and every other input have a different format, so they are never replaced.
    """
    if path is None:
        return
    require_writable(path)
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return
    try:
        is_replaceable = path.suffix == ".json" and is_previous_output(json.loads(path.read_bytes()))
    except OSError, ValueError, RecursionError:
        is_replaceable = False
    if not is_replaceable:
        raise ZooError(
            f"--json would overwrite {path}, which is not a .json file that this command wrote. Pass another path."
        )
