"""Device selection, non-blocking copies and device-dependent defaults."""

import os
from typing import Any

import torch
from torch import Tensor

from grounding_zoo.errors import ZooError, summarize_exception

GPU_CHUNK_SIZE_FACTOR = 8


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy numbers, an array or a CPU tensor to ``device``. Unlike ``torch.tensor``, this does not synchronize."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def to_tensor_like(values: Any, like: Tensor) -> Tensor:
    """Return ``like.new_tensor(values)`` without synchronizing the device."""
    return to_device(values, like.device, like.dtype)


def scale_chunk_size(limit: int, device: torch.device) -> int:
    """Scale ``limit``, a chunk size that is tuned for CPU caches, to ``device``."""
    return limit if device.type == "cpu" else limit * GPU_CHUNK_SIZE_FACTOR


def select_device(name: str | torch.device | None, make_current: bool = True) -> torch.device:
    """Validate the device, and optionally make it the current GPU.

    The default is the GPU of ``LOCAL_RANK``, or else the CPU.
    """
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ZooError(f"Cannot use the device '{name}': {summarize_exception(error)}") from None
    if make_current and device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def get_default_training_precision(device: torch.device) -> str:
    """Return bf16 if the hardware supports it natively. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def get_device_name(device: torch.device) -> str:
    """Return the GPU's model name, or the device with its thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    thread_count = torch.get_num_threads()
    return f"{device}, {thread_count} {'thread' if thread_count == 1 else 'threads'}"
