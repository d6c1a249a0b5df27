"""Loads pretrained weights into a timm feature extractor, and checks their coverage."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grounding_zoo.compat.checkpoints import wrap_timm_loader
from grounding_zoo.errors import ZooError, summarize_exception
from grounding_zoo.io.files import LAST_CHECKPOINT_NAME
from grounding_zoo.io.serialization import read_weights
from grounding_zoo.io.state_dicts import require_state_dict
from grounding_zoo.models.coverage import (
    Coverage,
    compute_pretrained_coverage,
    get_learned_tensors,
    load_pretrained_state,
    strip_prefix,
)

WEIGHTS_FILE_NAMES = (LAST_CHECKPOINT_NAME, "model.safetensors", "pytorch_model.bin")


def load_timm_weights(
    body: nn.Module, create_extractor: Callable[..., nn.Module], model_name: str, path: Path | None
) -> None:
    """Load the weights of a timm model into ``body``.

    Args:
        body: The feature extractor.
        create_extractor: Builds another such extractor, from further arguments of ``timm.create_model``.
        model_name: The timm name.
        path: A file or directory, or None for the hub.
    """
    source = str(path or model_name)
    target = f"the backbone {model_name}"
    overlay: dict[str, Any] | None = None
    if path is not None:
        path = _find_weights_file(path)
        if path.suffix == ".npz":
            overlay = {"file": str(path), "custom_load": True}
        else:
            state = require_state_dict(read_weights(path), path, prefer_ema=True)
            if compute_pretrained_coverage(body, strip_prefix(state, body, source)).is_complete:
                load_pretrained_state(body, state, source, target)
                return
            overlay = {"state_dict": state, "custom_load": False}

    # timm converts other layouts and resizes position embeddings, but never reports missing keys.
    loader = _TrackingLoader(source, is_file=path is not None)
    try:
        with wrap_timm_loader(loader.load):
            extractor = create_extractor(pretrained=True, pretrained_cfg_overlay=overlay)
    except ZooError:
        raise
    except Exception as error:  # the hub's client, safetensors and torch each have their own exception types
        raise ZooError(
            f"Cannot load the pretrained weights of {model_name}: {summarize_exception(error)}\n"
            "Pass a local copy with -o model.backbone.pretrained=FILE_OR_DIR, "
            "or start from random weights with -o model.backbone.pretrained=False."
        ) from None
    loader.compute_coverage(extractor).require_complete(source, target)
    body.load_state_dict(extractor.state_dict())


def _find_weights_file(path: Path) -> Path:
    path = path.expanduser()
    if not path.exists():
        raise ZooError(f"The weights {path} in model.backbone.pretrained do not exist.")
    if not path.is_dir():
        return path
    for name in WEIGHTS_FILE_NAMES:
        if (path / name).is_file():
            return path / name
    raise ZooError(f"The directory {path} in model.backbone.pretrained has none of {', '.join(WEIGHTS_FILE_NAMES)}.")


class _TrackingLoader:
    """Wraps timm's ``load_pretrained``, which runs on the classification model before it is pruned and renamed.

    The learned tensors are filled with NaN first, so those that timm does not overwrite can be identified.
    """

    def __init__(self, source: str, is_file: bool) -> None:
        self.source = source
        self.is_file = is_file
        self.tensors: dict[str, Tensor] = {}
        self.file_coverage = Coverage([], [], {}, [])

    def load(self, timm_load: Callable[..., None], model: nn.Module, filter_fn: Any = None, **arguments: Any) -> None:
        def convert_state(state: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
            if self.is_file:
                state = strip_prefix(state, model, self.source)
            # Some filters misdetect a file without a classifier as the original authors' layout, and rename its keys.
            is_converted = self.is_file and len(compute_pretrained_coverage(model, state).matched) == len(state)
            if filter_fn is not None and not is_converted:
                takes_model = len(inspect.signature(filter_fn).parameters) > 1
                state = filter_fn(state, model) if takes_model else filter_fn(state)
            self.file_coverage = compute_pretrained_coverage(model, state)
            return {key: state[key] for key in self.file_coverage.matched}

        self.tensors = get_learned_tensors(model)
        for tensor in self.tensors.values():
            tensor.detach().fill_(torch.nan)
        timm_load(model, filter_fn=convert_state, **{**arguments, "strict": False})

    def compute_coverage(self, extractor: nn.Module) -> Coverage:
        """Return the coverage of the tensors that remain in ``extractor``, under the classification model's keys."""
        retained_ids = {id(tensor) for tensor in get_learned_tensors(extractor).values()}
        retained = {key: tensor for key, tensor in self.tensors.items() if id(tensor) in retained_ids}
        retained_modules = {key.partition(".")[0] for key in retained}
        coverage = self.file_coverage
        mismatched = {key: description for key, description in coverage.mismatched.items() if key in retained}
        missing = [key for key, tensor in retained.items() if key not in mismatched and tensor.isnan().any()]
        unexpected = [key for key in coverage.unexpected if self.is_file and key.partition(".")[0] in retained_modules]
        return replace(coverage, missing=missing, mismatched=mismatched, unexpected=unexpected)
