"""Finds the state dict among the entries of a weights file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grounding_zoo.errors import ZooError, format_truncated_list
from grounding_zoo.io.unpickling import SkippedObject

MODEL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net")
EMA_KEYS = ("state_dict_ema", "model_ema")


def find_state_dict(content: Mapping[Any, Any], prefer_ema: bool = False) -> dict[str, Tensor]:
    """Unwrap ``{"model": ...}``, ``{"state_dict": ...}`` and similar, and normalize the keys.

    Args:
        content: The result of ``read_weights``.
        prefer_ema: Use the EMA weights if the file has both sets.

    Returns:
        The tensors by name. It is empty if there is no state dict, or if several have unconventional keys.
    """
    for key in (*EMA_KEYS, *MODEL_KEYS) if prefer_ema else (*MODEL_KEYS, *EMA_KEYS):
        if isinstance(content.get(key), Mapping) and (state := find_state_dict(content[key], prefer_ema)):
            return state
    nested_keys = _find_nested_keys(content)
    if len(nested_keys) > 1:
        return {}
    entries = content[nested_keys[0]] if nested_keys else content
    tensors = {key: _convert_to_tensor(value) for key, value in entries.items() if _is_weight(key, value)}
    state = {normalize_key(key): value for key, value in tensors.items()}
    return state if len(state) == len(tensors) else tensors


def require_state_dict(content: Mapping[Any, Any], source: str | Path, prefer_ema: bool = False) -> dict[str, Tensor]:
    """Call ``find_state_dict``, and raise a ``ZooError`` that names ``source`` and the cause if it finds nothing."""
    if state := find_state_dict(content, prefer_ema):
        return state
    if nested_keys := _find_nested_keys(content):
        raise ZooError(
            f"{source} has several state dicts, under the keys {format_truncated_list(nested_keys, 5)}. "
            "Save the one to load in a separate file."
        )
    for key in MODEL_KEYS:
        if isinstance(content.get(key), SkippedObject):
            raise ZooError(
                f"{source} contains no weights but a pickled {content[key].global_name}, which could run code. "
                "Save the model's state_dict() with torch.save instead."
            )
    raise ZooError(f"{source} contains no weights in a supported layout.")


def normalize_key(key: str) -> str:
    """Remove the segments that ``torch.compile`` and ``DistributedDataParallel`` add to a key."""
    return key.replace("_orig_mod.", "").removeprefix("module.")


def _find_nested_keys(content: Mapping[Any, Any]) -> list[Any]:
    return [
        key
        for key, value in content.items()
        if isinstance(value, Mapping) and any(_is_weight(*entry) for entry in value.items())
    ]


def _is_weight(key: Any, value: Any) -> bool:
    is_numeric_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return isinstance(key, str) and (isinstance(value, Tensor) or is_numeric_array)


def _convert_to_tensor(value: Tensor | np.ndarray) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
