"""Saves a run's complete state to last.pth, and restores it."""

import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, get_rank

from grounding_zoo.configuration.schema import Config
from grounding_zoo.engine.hooks.ema import ModelEMA
from grounding_zoo.engine.runner import ZooRunner
from grounding_zoo.engine.training_record import SplitFingerprints
from grounding_zoo.models.model import GroundingModel
from grounding_zoo.weights.checkpoint import Checkpoint
from grounding_zoo.weights.state_dict import load_state_dict_strict


class TrainingState:
    """Builds a run's checkpoints, and restores the run from one.

    A checkpoint's ``state_dict`` is the first model's, with the EMA applied. Its ``training`` entry holds the rest.
    """

    def __init__(
        self, models: Sequence[GroundingModel], ema: ModelEMA, config: Config, splits: SplitFingerprints
    ) -> None:
        self.model, *self.auxiliary_models = models
        self.splits = {split: fingerprint.to_dict() for split, fingerprint in splits.items()}
        self.ema = ema
        self.config = config

    def get_weights(self) -> dict[str, torch.Tensor]:
        return {**self.model.state_dict(), **self.ema.average}

    def build_checkpoint(self, training: dict[str, Any] | None = None) -> Checkpoint:
        model = self.model
        return Checkpoint(self.get_weights(), self.config.to_dict(), model.assets(), training, model.trained_on)

    def collect(self, runner: ZooRunner, step: int, after_error: bool = False) -> dict[str, Any]:
        """Collect what a resume needs. This is a collective call, unless ``after_error`` is set."""
        rng_state = _get_rng_state(self.model.device)
        return {
            "step": step,
            "optimizer": runner.optim_wrapper.get_optimizer_state(),
            "random": [*[{}] * get_rank(), rng_state] if after_error else all_gather_object(rng_state),
            "live": self.ema.online_parameters,
            "twins": [dict(model.state_dict()) for model in self.auxiliary_models],
            "splits": self.splits,
            "after_error": after_error,
            "stopped_early": runner.train_loop.stopped_early,
        }

    def restore(self, runner: ZooRunner, training: dict[str, Any]) -> None:
        """Restore the schedulers, optimizers, online weights and random generators from a ``collect`` result."""
        # The schedule is replayed and not loaded, so that --max-iters can lengthen a run.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
            for _ in range(runner.iter):
                for scheduler in runner.param_schedulers:
                    scheduler.step()
        runner.optim_wrapper.load_optimizer_state(training["optimizer"])
        self.ema.load_online_parameters(training["live"])
        if get_rank() < len(training["random"]):
            _set_rng_state(training["random"][get_rank()], self.model.device)


def load_auxiliary_weights(training: dict[str, Any], path: Path, models: Sequence[GroundingModel]) -> None:
    """Load a wrapper's auxiliary models from the ``training`` entry of the checkpoint at ``path``."""
    for model, state_dict in zip(models, training["twins"], strict=True):
        load_state_dict_strict(model, state_dict, path)


def _get_rng_state(device: torch.device) -> dict[str, Any]:
    """Return the generators' states. Plugins and mmdet's components use Python's and NumPy's."""
    algorithm, keys, *remaining_fields = np.random.get_state()
    states = {
        "cpu": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (algorithm, list(map(int, keys)), *remaining_fields),
    }
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def _set_rng_state(states: dict[str, Any], device: torch.device) -> None:
    setters: dict[str, Any] = {"cpu": torch.set_rng_state, "python": random.setstate, "numpy": np.random.set_state}
    if device.type == "cuda":
        setters["cuda"] = torch.cuda.set_rng_state
    for name in setters.keys() & states.keys():
        setters[name](states[name])
