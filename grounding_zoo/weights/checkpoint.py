"""The native checkpoint format: tensors and plain data, sufficient for prediction."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grounding_zoo import __version__
from grounding_zoo.configuration.schema import validate_config
from grounding_zoo.errors import ZooError, summarize_exception
from grounding_zoo.io.files import LAST_CHECKPOINT_NAME, atomic_write, is_file
from grounding_zoo.io.serialization import read_weights
from grounding_zoo.io.state_dicts import require_state_dict
from grounding_zoo.weights.converters import convert_layout
from grounding_zoo.weights.hub import WEIGHTS_NAME, read_model_metadata

FORMAT = "grounding_zoo"
FORMAT_VERSION = 1
HEADER = {"format": FORMAT, "format_version": FORMAT_VERSION, "written_by": __version__}
STORED_FIELDS = ("state_dict", "config", "assets", "training", "trained_on")


@dataclass(frozen=True)
class Checkpoint:
    """The content of a weights file. A file in another format has no config, assets or training state."""

    state_dict: dict[str, Tensor]
    config: dict[str, Any] | None = None
    assets: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By component, the data that rebuilds it without network access, such as a vocabulary or an architecture."""
    training: dict[str, Any] | None = None
    """The state for resuming: the step, the optimizer state and the RNG states."""
    trained_on: dict[str, Any] | None = None
    """A serialized ``TrainingRecord``. Older checkpoints have none."""
    requires: dict[str, Any] = field(default_factory=dict)
    optional: dict[str, str] = field(default_factory=dict)
    trained_with: dict[str, Any] = field(default_factory=dict)
    """The last three fields are as in ``ConvertedCheckpoint``. They are not stored, because the config is."""


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write ``checkpoint`` atomically, in the native format."""
    with atomic_write(path) as file:
        try:
            torch.save(HEADER | {key: getattr(checkpoint, key) for key in STORED_FIELDS}, file)
        except RuntimeError as error:  # torch wraps the OSError of a failed write
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a weights file onto the CPU.

    Args:
        path: A native checkpoint, a work directory, an exported directory, a file that a registered converter accepts,
            or a bare state dict with the model's keys.
    """
    if is_file(path / LAST_CHECKPOINT_NAME):
        path = path / LAST_CHECKPOINT_NAME
    elif is_file(path / WEIGHTS_NAME):
        if (metadata := read_model_metadata(path)).get("format") == FORMAT:
            return _parse_native_checkpoint(metadata | {"state_dict": read_weights(path / WEIGHTS_NAME)}, path)
        path = path / WEIGHTS_NAME
    elif is_file(path / "results.csv"):
        raise ZooError(f"{path} is a study. Pass a run's directory under trainings/, as listed in its results.csv.")
    elif path.is_dir():
        raise ZooError(f"The directory {path} contains neither {LAST_CHECKPOINT_NAME} nor {WEIGHTS_NAME}.")
    content = read_weights(path)
    if content.get("format") == FORMAT:
        return _parse_native_checkpoint(content, path)
    try:
        converted = convert_layout(content)
    except (AttributeError, KeyError, TypeError) as error:
        raise ZooError(f"{path} is corrupt: {summarize_exception(error)}") from None
    return Checkpoint(**vars(converted)) if converted else Checkpoint(require_state_dict(content, path))


def _parse_native_checkpoint(content: dict[str, Any], path: Path) -> Checkpoint:
    if content.get("format_version") != FORMAT_VERSION:
        raise ZooError(
            f"{path} has checkpoint format {content.get('format_version')}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade Grounding Zoo."
        )
    for key in ("state_dict", "config", "assets"):
        if not isinstance(content.get(key), dict):
            raise ZooError(f"{path} is corrupt: it has no '{key}'.")
    if not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in content["state_dict"].items()):
        raise ZooError(f"{path} is corrupt: its 'state_dict' has entries that are not named tensors.")
    settings = validate_config(content["config"]).model.to_flat_dict()
    return Checkpoint(**{key: content.get(key) for key in STORED_FIELDS}, trained_with=settings)  # type: ignore[arg-type]
