"""An exponential moving average of the weights. Validation and checkpoints use the average."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.hooks import Hook
from torch import Tensor, nn

from grounding_zoo.models.model import GroundingModel


class ModelEMA(Hook):
    """Average the trainable parameters and their BatchNorm statistics. With ``decay=None`` it is a no-op."""

    def __init__(self, model: GroundingModel, decay: float | None) -> None:
        self.decay = decay
        self.online_parameters: dict[str, Tensor] = {}
        if decay:
            self.online_parameters = {
                name: value.data for name, value in model.named_parameters() if value.requires_grad
            }
            for name, norm in model.named_modules():
                if isinstance(norm, nn.BatchNorm2d) and norm.weight.requires_grad:
                    self.online_parameters |= {
                        f"{name}.{key}": buffer for key, buffer in norm.named_buffers() if buffer.is_floating_point()
                    }
        self.average = {name: value.clone() for name, value in self.online_parameters.items()}

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any, outputs: Any) -> None:
        self.update()

    def update(self) -> None:
        if self.decay:
            torch._foreach_lerp_(list(self.average.values()), list(self.online_parameters.values()), 1 - self.decay)

    def load_online_parameters(self, values: dict[str, Tensor]) -> None:
        for name, value in self.online_parameters.items():
            value.copy_(values[name])

    @contextmanager
    def apply_average(self) -> Iterator[None]:
        """Give the model the averaged weights within this context."""
        online_parameters = {name: value.clone() for name, value in self.online_parameters.items()}
        self.load_online_parameters(self.average)
        try:
            yield
        finally:
            self.load_online_parameters(online_parameters)
