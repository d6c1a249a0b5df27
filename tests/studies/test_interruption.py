"""A running training saves its progress on every way in which a study or a Slurm job ends."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from grounding_zoo.plugins import load_plugins
from tests.studies.helpers import CONFIG, plan_study, write_dataset

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]

STEP_COUNT = 40
# At step 3 of the first attempt, the hook signals the process that started the worker or its torchrun.
PLUGIN = """
import os, time
from pathlib import Path
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@HOOKS.register_module(force=True)
class SignalHook(Hook):
    def __init__(self, signals):
        self.signals = signals

    def before_train(self, runner):
        self.first_step = runner.iter
        if runner.rank == 0:
            with open("first_steps.txt", "a") as file:
                print(runner.iter, file=file)

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        if self.first_step == 0 and runner.iter == 2 and runner.rank == 0:
            pid = os.getppid()
            if runner.world_size > 1:
                pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            for signal_number in self.signals:
                os.kill(pid, signal_number)
        if self.first_step == 0 and runner.iter >= 2:
            time.sleep(0.5)
"""


def create_overrides(signals):
    write_dataset()
    Path("signal_plugin.py").write_text(PLUGIN)
    hook = {"type": "SignalHook", "signals": list(map(int, signals))}
    return {"custom_hooks": [hook], "train.steps": STEP_COUNT, "train.batch_size": 2, "train.validate_every": 1000}


@pytest.mark.parametrize(("signal_name", "expected_code"), [("SIGKILL", -9), ("SIGTERM", 143)])
def test_terminated_study_saves_checkpoint(signal_name, expected_code):
    study = {"config": CONFIG, "dataset": "jsonl", "overrides": create_overrides([signal.Signals[signal_name]])}
    Path("signals.json").write_text(json.dumps(study))
    options = ["--data-root", "data", "--plugin", "signal_plugin.py", "--work-dir", "study", "--device", "cpu"]
    process = subprocess.run([sys.executable, "-m", "grounding_zoo", "ablate", "signals.json", *options], check=False)
    assert process.returncode == expected_code
    (directory,) = Path("study/trainings").iterdir()
    with FileLock(directory / ".worker0.lock", timeout=120 if signal_name == "SIGKILL" else 0):
        assert 3 <= torch.load(directory / "last.pth")["training"]["step"] < STEP_COUNT


@pytest.mark.parametrize(
    ("signal_names", "process_count"), [(["SIGUSR2"], 2), (["SIGTERM", "SIGUSR2"], 1)], ids=["timeout", "preemption"]
)
def test_slurm_job_saves_checkpoint_and_is_requeued(monkeypatch, signal_names, process_count):
    from grounding_zoo.studies.launchers import SlurmLauncher

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    overrides = create_overrides(signal.Signals[name] for name in signal_names)
    load_plugins(["signal_plugin.py"])
    (run,) = plan_study({"plugins": ["signal_plugin.py"], "device": "cpu"}, overrides=overrides)
    (training,) = run.evaluation_job.dependencies
    training.write_spec()
    SlurmLauncher({"cluster": "local"}, 1, process_count).run(training)
    assert training.read_result()["steps"] == STEP_COUNT
    first_step, resumed_step = map(int, Path("first_steps.txt").read_text().split())
    assert first_step == 0 and 3 <= resumed_step < STEP_COUNT
