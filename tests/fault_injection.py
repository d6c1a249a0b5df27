"""Runs training in a subprocess, and injects a signal or a file size limit."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from grounding_zoo.cli import main
from grounding_zoo.engine.optim import MultiOptimWrapper


@dataclass(frozen=True)
class FaultSpec:
    """When and how training fails.

    Attributes:
        signal: The signal to send.
        steps: Send it at the start of this backward pass.
        seconds: Delay the signal of `steps` by this time.
        saves: Send it when this checkpoint is half written.
        max_file_size: The limit on the size of written files, in bytes.
    """

    signal: int = signal.SIGKILL
    steps: int | None = None
    seconds: float = 0.0
    saves: int | None = None
    max_file_size: int | None = None


def train_with_fault(fault, arguments, log="output.txt"):
    """Return the exit code. A fork server has PyTorch imported already, and no threads that a fork could break."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "grounding_zoo.engine.multi_stage", "mmdet.models", "timm", "torch._dynamo"]
    )
    process = context.Process(target=_train, args=(fault, list(map(str, arguments)), Path.cwd(), log))
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode


def _train(fault, arguments, directory, log):
    import resource

    os.chdir(directory)
    os.setpgrp()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    torch.set_num_threads(1)
    if fault.max_file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (fault.max_file_size,) * 2)
    original_backward = MultiOptimWrapper.backward
    original_save = torch.save
    counts = {"steps": 0, "saves": 0}

    def send_signal():
        """Signal the process group from another process, as a terminal or a scheduler does."""
        os.spawnlp(os.P_WAIT, "sh", "sh", "-c", f"kill -{int(fault.signal)} -{os.getpid()}")

    def run_backward(self, loss):
        counts["steps"] += 1
        if counts["steps"] == fault.steps:
            if fault.seconds:
                threading.Timer(fault.seconds, send_signal).start()
            else:
                send_signal()
        # Like a plugin, sample from Python's and NumPy's generators.
        original_backward(self, loss * (1 + random.random() + np.random.random()))

    def save_checkpoint(content, file):
        counts["saves"] += 1
        original_save(content, file)
        if counts["saves"] == fault.saves:
            file.truncate(file.tell() // 2)
            send_signal()

    MultiOptimWrapper.backward = run_backward
    torch.save = save_checkpoint
    main(["train", *arguments, "--device", "cpu"])
