"""Logging of scalars to curves, TensorBoard and W&B, and redirection of library warnings."""

import logging
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from PIL import Image

from grounding_zoo.utils.warning_log import redirect_warnings
from grounding_zoo.visualization.curves import read_logged_scalars
from tests.helpers import FAST_OVERRIDES, PAPERS, read_json


@pytest.fixture
def train(shapes):
    options = ["train.steps=4", "train.log_every=1", "train.batch_size=1"]
    return "train", "lgfpn_tiny_shapes", "--data-root", shapes, "--work-dir", "run", "--resume", "-o", *options


def test_curves_and_tensorboard_cover_resumed_run(gzoo, train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    gzoo(*train, "--log-to", "tensorboard", "--max-iters", 2)
    assert "curves.png" in gzoo(*train, "--log-to", "tensorboard").out
    board = events.EventAccumulator("run/tensorboard").Reload()
    assert {event.step: event.value for event in board.Scalars("loss")} == pytest.approx(
        read_logged_scalars(Path("run"))["loss"]
    )
    assert [event.step for event in board.Scalars("loss")] == [1, 2, 3, 4]
    assert board.Scalars("val/box_miou")[-1].value == pytest.approx(read_json("run/metrics.json")["box_miou"])
    assert Image.open("run/curves.png").width > 1000


@pytest.mark.slow
def test_wandb_resumes_same_run(gzoo, train, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    directories = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (directories | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(name, value)
    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, data, **k: logged.append((run.id, data)) or log(run, data, **k))
    gzoo(*train, "--log-to", "wandb", "--max-iters", 2)
    gzoo(*train, "--log-to", "wandb")
    wandb.teardown()
    assert len({id for id, _ in logged}) == 1 and list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {event["step"]: event["loss"] for _, event in logged if "loss" in event} == read_logged_scalars(Path("run"))[
        "loss"
    ]


def test_missing_extra_is_reported_before_training(gzoo, train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install '.[wandb]'" in gzoo.expect_error(*train, "--log-to", "wandb") and not Path("run").exists()


def test_redirect_warnings_uses_innermost_log(capsys):
    with redirect_warnings(Path("outer.log")), redirect_warnings(Path("inner.log")):
        warnings.warn("from Python", stacklevel=1)
        logging.getLogger("a.library").warning("from a logger")
    assert all(fragment in Path("inner.log").read_text() for fragment in ("from Python", "from a logger"))
    assert not Path("outer.log").exists() and capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_commands_print_no_warnings_or_config(shapes, scene, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    commands = [["data", "check", "nice_tiny_shapes", "--data-root", shapes], ["info", "upsnet_r50_coco"]]
    for paper in PAPERS:
        options = [
            *(f"{key}={value}" for key, value in FAST_OVERRIDES[paper].items()),
            "optim_wrapper.accumulative_counts=2",
        ]
        train = ["train", f"{paper}_tiny_shapes", "--data-root", shapes, "--work-dir", paper, "--max-iters", 2]
        commands += [[*train, "-o", *options], ["test", paper]]
    commands += [["predict", "upsnet", scene], ["explain", "lgfpn", scene, "--text", "circle"]]
    script = f"""
import contextlib, grounding_zoo.cli
for command in {[list(map(str, command)) for command in commands]}:
    with contextlib.suppress(SystemExit):
        grounding_zoo.cli.main(command)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    for fragment in ("Warning", "WARNING", "INFO", "site-packages", "mmengine", "optim_wrapper", "error:"):
        assert fragment not in run.stdout + run.stderr
    assert all(fragment in Path("lgfpn/train.log").read_text() for fragment in ("optim_wrapper", "UserWarning"))


def test_logged_scalars_omit_steps_of_unsaved_run():
    for name, steps in {"1": [1, 2, 3, 4], "2": [1, 2]}.items():
        Path(name, "vis_data").mkdir(parents=True)
        Path(name, "vis_data/scalars.json").write_text("".join(f'{{"step": {n}, "loss": {name}}}\n' for n in steps))
    assert read_logged_scalars(Path())["loss"] == {1: 2, 2: 2}
