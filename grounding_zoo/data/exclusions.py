"""Matching of ``dataset.exclude`` against a split's images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath


class ImageExclusions:
    """Matches images by file name, or by path for an entry that contains a separator.

    Args:
        entries: The value of ``dataset.exclude``.
        root: The data root, to which the paths are relative.

    Attributes:
        unmatched_entries: The entries that ``match`` has not matched yet.
    """

    def __init__(self, entries: Sequence[str], root: Path) -> None:
        self.unmatched_entries = set(entries)
        self._entries_by_name: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        for entry in entries:
            path = entry.replace("\\", "/")
            absolute_path = _normalize_path(root / path) if "/" in path else None
            self._entries_by_name[PurePosixPath(path).name].append((entry, absolute_path))

    def match(self, image: Path) -> bool:
        """Return whether ``image`` is excluded, and record the entries that match it."""
        candidates = self._entries_by_name.get(image.name, ())
        matches = [entry for entry, path in candidates if path is None or path == _normalize_path(image)]
        self.unmatched_entries.difference_update(matches)
        return bool(matches)


def _normalize_path(path: Path) -> str:
    return os.path.normpath(path.absolute())
