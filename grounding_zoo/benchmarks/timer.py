"""A per-stage timer. On a GPU it uses CUDA events, so that it adds no synchronization."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

DEFAULT_STAGE = "other"


class StageTimer:
    """Attributes elapsed time to the innermost active stage."""

    def __init__(self, device: torch.device) -> None:
        self.is_gpu = device.type == "cuda"
        self._stage_stack = [DEFAULT_STAGE]
        self._timestamps: list[tuple[str, Any]] = []

    def restart(self) -> None:
        self._timestamps.clear()
        self._record_timestamp()

    def _record_timestamp(self) -> None:
        if self.is_gpu:
            event = torch.cuda.Event(enable_timing=True)
            self._timestamps.append((self._stage_stack[-1], event))
            event.record()
        else:
            self._timestamps.append((self._stage_stack[-1], time.perf_counter()))

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        self._stage_stack.append(name)
        self._record_timestamp()
        try:
            yield
        finally:
            self._stage_stack.pop()
            self._record_timestamp()

    def wrap_methods(self, stage_name: str, instance: object, *method_names: str) -> None:
        """Attribute every later call of these methods of ``instance`` to ``stage_name``."""
        for method_name in method_names:
            setattr(instance, method_name, self.time_stage(stage_name)(getattr(instance, method_name)))

    def wrap_iterable(self, stage_name: str, items: Iterable[Any]) -> Iterator[Any]:
        """Attribute the wait for each item to ``stage_name``."""
        iterator = iter(items)
        return iter(self.time_stage(stage_name)(lambda: next(iterator, None)), None)

    def get_stage_seconds(self) -> dict[str, float]:
        """Return each stage's total time since ``restart``."""
        self._record_timestamp()
        if self.is_gpu:
            torch.cuda.synchronize()
        totals: dict[str, float] = defaultdict(float)
        for (name, start), (_, end) in pairwise(self._timestamps):
            totals[name] += start.elapsed_time(end) / 1000 if self.is_gpu else end - start
        return dict(totals)
