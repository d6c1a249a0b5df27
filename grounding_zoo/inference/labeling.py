"""``gzoo data label``: writes a model's predictions as a JSON Lines dataset."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from grounding_zoo.data.readers.jsonl import MODEL_LABELLED
from grounding_zoo.errors import ZooError
from grounding_zoo.inference.results import Result

# A smaller box is not a usable target, and the reader would take it for normalized coordinates.
MIN_BOX_SIDE = 2


def write_labels(results: Iterable[Result], path: Path, model_name: str) -> tuple[int, int]:
    """Write a line for each phrase that has a detection. After an exception, the file has the finished images.

    Args:
        results: One result for each image file.
        path: A new file. It is not created if there is no line.
        model_name: The value of each line's ``model``.

    Returns:
        The number of lines, and of images that have any.
    """
    line_count = image_count = 0
    for result in results:
        records = _build_records(result, path.resolve().parent, model_name)
        if lines := [json.dumps(record, ensure_ascii=False) + "\n" for record in records]:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a" if line_count else "x", encoding="utf-8", errors="backslashreplace") as file:
                    file.write("".join(lines))
            except OSError as error:
                raise ZooError(f"Cannot write {path}: {error.strerror}.") from None
            line_count += len(lines)
            image_count += 1
    return line_count, image_count


def _build_records(result: Result, root: Path, model_name: str) -> Iterator[dict[str, Any]]:
    """Yield the most confident detection of each phrase, with the image's path relative to ``root``."""
    image_path = Path(str(result.name))
    relative_path = Path(os.path.relpath(image_path.parent.resolve() / image_path.name, root)).as_posix()
    seen_phrases = set()
    for record in result.records():
        x1, y1, x2, y2 = record["box"]
        if record["phrase"] in seen_phrases or min(x2 - x1, y2 - y1) < MIN_BOX_SIDE:
            continue
        seen_phrases.add(record["phrase"])
        yield {
            "image": relative_path,
            "text": record["phrase"],
            "box": [round(value, 2) for value in record["box"]],
            **{key: record[key] for key in ("score", "mask") if key in record},
            "source": MODEL_LABELLED,
            "model": model_name,
        }
