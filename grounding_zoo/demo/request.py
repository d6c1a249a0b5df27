"""Validates the page's inputs. It needs no model, so it precedes any download or training."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from grounding_zoo.demo.file_store import FileStore
from grounding_zoo.demo.model_store import PromptKind
from grounding_zoo.demo.strokes import rasterize_strokes
from grounding_zoo.errors import ZooError
from grounding_zoo.inference.inferencer import Inferencer
from grounding_zoo.inference.results import Result
from grounding_zoo.limits import check_prompts
from grounding_zoo.structures.text import Text


@dataclass(frozen=True)
class Request:
    """Validated inputs. A prompt of a kind that no selected model takes is empty."""

    image: Image.Image
    image_name: str
    texts: list[str]
    supports: list[tuple[Image.Image, np.ndarray]]
    threshold: float | None

    def get_texts(self, prompt_kind: PromptKind) -> list[str]:
        return self.texts if prompt_kind == "text" else []

    def run_model(self, inferencer: Inferencer, prompt_kind: PromptKind) -> Result:
        supports = self.supports if prompt_kind == "support" else []
        result = inferencer(self.image, self.get_texts(prompt_kind), self.threshold, supports)
        result.name = self.image_name
        return result


def parse_request(
    files: FileStore,
    prompt_kinds: Collection[PromptKind],
    image: dict[str, Any],
    text: str | None,
    support: dict[str, Any],
    threshold: str | None,
) -> Request:
    """Convert the components' values for models that take ``prompt_kinds``. Raise ``ZooError`` if one is invalid."""
    if "id" not in image:
        raise ZooError(image.get("error") or "Upload an image, or choose an example.")
    texts = _parse_texts(text or "") if "text" in prompt_kinds else []
    supports = [_parse_support(files, support)] if "support" in prompt_kinds else []
    return Request(files.read_image(image["id"]), image["name"], texts, supports, _parse_threshold(threshold or ""))


def _parse_texts(text: str) -> list[str]:
    texts = [line for line in text.splitlines() if line.strip()]
    if not texts:
        raise ZooError("Enter a text prompt.")
    check_prompts(texts, 0)
    for line in texts:
        Text.parse(line)
    return texts


def _parse_support(files: FileStore, support: dict[str, Any]) -> tuple[Image.Image, np.ndarray]:
    if "id" not in support:
        raise ZooError(
            support.get("error") or "Upload a support image and paint over its object, or choose an example."
        )
    image = files.read_image(support["id"])
    mask = rasterize_strokes(support.get("strokes", ()), image.size)
    if not mask.any():
        raise ZooError("Paint over the object in the support image.")
    return image, mask


def _parse_threshold(text: str) -> float | None:
    if not text.strip():
        return None
    error = ZooError(f"The score threshold must be a number from 0 to 1, not {text!r}.")
    try:
        threshold = float(text.replace(",", "."))
    except ValueError:
        raise error from None
    if not 0 <= threshold <= 1:
        raise error
    return threshold
