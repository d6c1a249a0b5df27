"""The content hashes from which job keys are computed. They are a stored format."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grounding_zoo.configuration.schema import Config
from grounding_zoo.data.sample_serialization import serialize_sample_for_study
from grounding_zoo.data.source import DataSource, list_sample_files
from grounding_zoo.io.files import read_json, write_json
from grounding_zoo.utils.console import create_progress_bar

# The fields of ``dataset`` that do not affect the samples of a given split.
EVALUATION_FIELDS = {"val", "test", "metrics", "shots", "episodes", "min_pixels"}


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def hash_source(path: Path) -> str:
    """Hash a plugin's source file."""
    return compute_digest(path.read_bytes())


class Fingerprints:
    """Hashes of files' content. A file is read again only if its path, size or modification time has changed.

    Args:
        cache_path: The JSON file that stores the hashes. None, for a dry run, hashes only the files' metadata.
        is_read_only: Do not update ``cache_path``, which concurrent workers share.
    """

    def __init__(self, cache_path: Path | None, is_read_only: bool = False) -> None:
        self.cache_path = cache_path
        self.is_read_only = is_read_only
        self.content_hashes: dict[str, str] = read_json(cache_path) if cache_path and cache_path.is_file() else {}
        self._split_hashes: dict[str, str] = {}

    def hash_files(self, paths: Iterable[Path]) -> str:
        """Return one hash of the content of all ``paths``, in order."""
        paths = list(paths)
        metadata_hash = compute_digest(
            [(path.resolve(), (status := path.stat()).st_size, status.st_mtime_ns) for path in paths]
        )
        if self.cache_path is None:  # a dry run reuses nothing
            return metadata_hash
        if metadata_hash not in self.content_hashes:
            content = hashlib.sha256()
            for path in create_progress_bar(paths, "fingerprint", "file", leave=False):
                with path.open("rb") as file:
                    while block := file.read(2**20):
                        content.update(block)
            self.content_hashes[metadata_hash] = content.hexdigest()[:12]
            if not self.is_read_only:
                write_json(self.cache_path, self.content_hashes)
        return self.content_hashes[metadata_hash]

    def hash_split(self, config: Config, split: str) -> str:
        """Hash a split's annotations as they are read, and its image and mask files, which must all exist."""
        key = compute_digest([config.dataset.model_dump(exclude=EVALUATION_FIELDS), config.captions, split])
        if key not in self._split_hashes:
            source = DataSource(config.dataset, config.captions)
            samples = source.read_and_validate(split)
            annotations = hashlib.sha256()
            for sample in samples:
                annotations.update(serialize_sample_for_study(sample, source.root))
            files = [path for paths in list_sample_files(samples).values() for path in paths]
            self._split_hashes[key] = compute_digest([annotations.hexdigest(), self.hash_files(files)])
        return self._split_hashes[key]
