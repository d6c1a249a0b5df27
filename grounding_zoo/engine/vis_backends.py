"""Backends for the logged scalars: a file, and optionally TensorBoard or Weights & Biases."""

from pathlib import Path
from typing import Any

from mmengine.visualization import WandbVisBackend

from grounding_zoo.configuration.schema import Config


def build_vis_backends(config: Config, work_dir: Path, is_resumed: bool) -> list[dict[str, Any]]:
    """Return the configs of mmengine's visualization backends. A resumed run continues its curves in both trackers."""
    init_kwargs = {"name": work_dir.resolve().name, "config": config.to_dict(), "dir": str(work_dir)}
    if is_resumed and (previous_run := max(work_dir.glob("wandb/*run-*-*"), default=None)):
        init_kwargs |= {"id": previous_run.name.rpartition("-")[2], "resume": "allow"}
    trackers: dict[str, dict[str, Any]] = {
        "tensorboard": {"type": "TensorboardVisBackend", "save_dir": str(work_dir / "tensorboard")},
        "wandb": {"type": StepWandbVisBackend, "init_kwargs": init_kwargs},
    }
    return [{"type": "LocalVisBackend"}, *(trackers[name] for name in dict.fromkeys(config.train.log_to))]


class StepWandbVisBackend(WandbVisBackend):
    """Log the step too. mmengine's backend drops it, so curves would be plotted against the log line's index."""

    def add_scalars(self, scalar_dict: dict[str, Any], step: int = 0, *args: Any, **kwargs: Any) -> None:
        self.experiment.define_metric("*", step_metric="step")
        super().add_scalars({**scalar_dict, "step": step})
