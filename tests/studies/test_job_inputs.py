"""A job stores no result for inputs that differ from those in its key."""

import json
from pathlib import Path

import pytest

from grounding_zoo import ZooError
from grounding_zoo.plugins import load_plugins
from grounding_zoo.studies import worker
from tests.engine.test_holdout import write_class
from tests.studies.helpers import plan_study, write_dataset, write_split

PLUGIN = """
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@HOOKS.register_module()
class InputHook(Hook): ...
"""


def run_job(job):
    job.write_spec()
    worker.main(job.directory)


@pytest.fixture
def run():
    write_dataset()
    Path("input_plugin.py").write_text(PLUGIN)
    Path("weights.pth").write_bytes(b"weights")
    load_plugins(["input_plugin.py"])
    overrides = {"custom_hooks": "InputHook", "train.weights": "weights.pth"}
    return plan_study({"plugins": ["input_plugin.py"]}, overrides=overrides)[0]


def test_edited_test_split_is_rejected_until_restored(run, monkeypatch):
    monkeypatch.setattr(worker, "_compute_result", lambda spec, directory: {"scores": {"acc@0.5": 97.5}})
    write_split("test", "another text")
    with pytest.raises(ZooError, match="the split 'test' of jsonl changed"):
        run_job(run.evaluation_job)
    assert not run.evaluation_job.is_done
    write_split("test")
    run_job(run.evaluation_job)
    assert run.evaluation_job.read_result()["scores"] == {"acc@0.5": 97.5}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("data/train0.png", "the split 'train'"), ("weights.pth", "weights.pth"), ("input_plugin.py", "input_plugin.py")],
)
def test_edit_during_training_invalidates_checkpoint(run, monkeypatch, name, expected):
    def train_and_edit(spec, directory):
        (directory / "last.pth").write_bytes(b"checkpoint")
        Path(name).write_bytes(Path(name).read_bytes() + b"\n")
        return {"steps": 1}

    monkeypatch.setattr(worker, "_compute_result", train_and_edit)
    (training,) = run.evaluation_job.dependencies
    with pytest.raises(ZooError, match=expected):
        run_job(training)
    assert not training.is_done and not (training.directory / "last.pth").exists()
    assert (training.directory / "invalid-1/last.pth").read_bytes() == b"checkpoint"


@pytest.mark.parametrize("is_split_explicit", [False, True])
def test_single_file_dataset_evaluates_held_out_split_by_default(is_split_explicit):
    write_dataset()
    options = {"max_iters": 1, "device": "cpu", "overrides": {"dataset.test": "train"} if is_split_explicit else {}}
    (run,) = plan_study(options, dataset="data/train.jsonl", overrides={"train.batch_size": 2})
    for job in run.evaluation_job.list_with_dependencies():
        run_job(job)
    config = json.loads((run.evaluation_job.directory / "config.json").read_text())
    assert config["dataset"]["test"] == ("train" if is_split_explicit else "val")
    assert ("2 of 2 images are training data" in run.evaluation_job.read_result()["protocol"]) == is_split_explicit


@pytest.mark.parametrize(
    "study",
    [
        {"overrides": {"dataset.test": "train"}},
        {"vary": {"dataset.test": ["train"]}},
        {"rows": [{"name": "row", "at_test": {"dataset.test": "train"}}]},
        {"rows": [{"name": "row", "test_dataset": "data/train.jsonl"}]},
    ],
)
def test_without_held_out_data_the_training_split_must_be_named(study):
    write_split("train")
    with pytest.raises(ZooError, match="is its training data"):
        plan_study(dataset="data/train.jsonl")
    (run,) = plan_study(dataset="data/train.jsonl", **study)
    assert run.config.dataset.test == "train" and run.evaluation_job.spec["is_split_named"]


def test_class_directories_without_a_fold_are_rejected_before_training(gzoo):
    for name in "ab":
        write_class(name)
    options = ["--dataset", "class_folders", "--data-root", "classes", "-o", "dataset.fold=None"]
    assert "is its training data" in gzoo.expect_error("ablate", "cyctr_tiny_shapes", "--work-dir", "study", *options)
    assert not Path("study/trainings").exists()


def test_override_of_a_varied_key_is_rejected(gzoo):
    message = gzoo.expect_error(
        "ablate", "lgfpn_tiny_shapes", "--vary", "model.neck.depth=1,2", "-o", "model.neck.depth=3"
    )
    assert "model.neck.depth is set twice" in message
