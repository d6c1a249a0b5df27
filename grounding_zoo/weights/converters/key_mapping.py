"""Renames state dict keys by tables of regular expressions."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Rule = tuple[str, str | Callable[[re.Match[str]], str] | None]
"""A pattern for a key's prefix, and its replacement. None drops a tensor that is known to be unused."""

IMAGENET_NORMALIZATION = {
    "normalize.mean": 255 * torch.tensor([0.485, 0.456, 0.406]),
    "normalize.std": 255 * torch.tensor([0.229, 0.224, 0.225]),
}


@dataclass(frozen=True)
class ConvertedCheckpoint:
    """A converter's result: tensors under the model's keys, and the config values that they depend on."""

    state_dict: dict[str, Tensor]
    requires: dict[str, Any] = field(default_factory=dict)
    """Required values of keys under ``model``. With other values the tensors would load, but give wrong results."""
    optional: dict[str, str] = field(default_factory=dict)
    """Modules that a config may omit, each with a description for messages."""
    trained_with: dict[str, Any] = field(default_factory=dict)
    """Values of keys under ``model`` that evaluation and prediction may change only by an explicit override."""


def rename_keys(state: Mapping[str, Tensor], rules: Sequence[Rule]) -> dict[str, Tensor]:
    """Apply the first rule that matches each key. Unmatched keys are kept, for the coverage check to report."""
    renamed = {}
    for key, value in state.items():
        pattern, replacement = next((rule for rule in rules if re.match(rule[0], key)), ("", ""))
        if replacement is not None:
            renamed[re.sub(f"^{pattern}", replacement, key, count=1)] = value
    return renamed
