"""The process group of a run that torchrun launched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


@contextmanager
def init_process_group(device: torch.device) -> Iterator[None]:
    """Initialize the default process group within this context, unless it exists or there is a single process."""
    owns_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if owns_group:
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):  # mmengine would do the same, with a warning
            os.environ.setdefault(name, "1")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if owns_group:
            dist.destroy_process_group()
