"""Distillation, the weight EMA and multi-stage training, tested through the CLI."""

import shutil
from pathlib import Path

import pytest
import torch

from grounding_zoo import Inferencer, catalog
from grounding_zoo.configuration.loader import ConfigOverrides, load_config
from grounding_zoo.engine.multi_stage import train_stages
from tests.helpers import read_json, run_processes

OVERRIDES = {"train.batch_size": 2, "model.neck.bank_size": 3, "train.steps": 6}
OPTIONS = [f"{key}={value}" for key, value in OVERRIDES.items()]


@pytest.fixture(scope="module")
def distilled_dir(shapes, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("distilled")
    runs = list(
        train_stages("toist-distill_tiny_shapes", ConfigOverrides(OVERRIDES, data_root=shapes), work_dir, device="cpu")
    )
    assert [run.config.name for run in runs] == [
        "toist_tiny_shapes",
        "toist-teacher_tiny_shapes",
        "toist-distill_tiny_shapes",
    ]
    return work_dir


@pytest.fixture
def distill_command(shapes, distilled_dir):
    """Return the command that runs only the last stage."""
    baseline, teacher = (distilled_dir / "stages" / f"toist{kind}_tiny_shapes/last.pth" for kind in ("", "-teacher"))
    options = ["stages=[]", f"train.wrapper.teacher={teacher}", *OPTIONS]
    return (
        "train",
        "toist-distill_tiny_shapes",
        "--data-root",
        shapes,
        "--device",
        "cpu",
        "--weights",
        baseline,
        "-o",
        *options,
    )


def load_last_checkpoint(work_dir):
    return torch.load(Path(work_dir, "last.pth"))


def test_checkpoint_stores_student_and_bank(distilled_dir):
    checkpoint = load_last_checkpoint(distilled_dir)
    assert not any("teacher" in key for key in checkpoint["state_dict"])
    assert checkpoint["state_dict"]["neck.0.bank.count"].nonzero().flatten().tolist() == [0, 1, 6, 9]
    teacher = load_last_checkpoint(distilled_dir / "stages/toist-teacher_tiny_shapes")
    assert "kite" in teacher["assets"]["prompt_encoder"]["vocabulary"]
    assert "kite" not in checkpoint["assets"]["prompt_encoder"]["vocabulary"]
    key = "head.decoder.box.0.weight"
    assert not checkpoint["training"]["twins"][0][key].equal(teacher["state_dict"][key])  # The teacher is trained too.


def test_prediction_needs_no_teacher_and_keeps_state(distilled_dir, scene, capsys):
    shutil.copy(distilled_dir / "last.pth", "student.pth")
    inferencer, without_swap = (
        Inferencer("student.pth"),
        Inferencer("student.pth", overrides={"model.neck.swap": False}),
    )
    before = {key: value.clone() for key, value in inferencer.model.state_dict().items()}
    first = inferencer(scene, "Dig hole with something.", threshold=0).records()
    assert first != without_swap(scene, "Dig hole with something.", threshold=0).records()
    assert "no bank" not in capsys.readouterr().err
    for text in ("water plant with something", "dig hole with a spade"):
        assert inferencer(scene, text, threshold=0).records() == without_swap(scene, text, threshold=0).records()
        assert "no bank for" in (message := capsys.readouterr().err) and "dig hole with something" in message
    assert inferencer(scene, "Dig hole with something.", threshold=0).records() == first
    torch.testing.assert_close(dict(inferencer.model.state_dict()), before, atol=0, rtol=0)


@pytest.mark.slow
def test_resumed_distillation_matches_uninterrupted_run(gzoo, distill_command, distilled_dir):
    gzoo(*distill_command, "--work-dir", "run", "--max-iters", 3)
    gzoo(*distill_command, "--work-dir", "run", "--resume")
    for get_state in (
        lambda checkpoint: checkpoint["state_dict"],
        lambda checkpoint: checkpoint["training"]["live"],
        lambda checkpoint: checkpoint["training"]["twins"],
    ):
        torch.testing.assert_close(
            get_state(load_last_checkpoint("run")), get_state(load_last_checkpoint(distilled_dir)), atol=0, rtol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "override",
    [
        "model.neck.clusters=1",
        "model.neck.swap=False",
        "model.neck.update=fifo",
        "train.wrapper.cluster_weight=0",
        "train.wrapper.preference_weight=0",
        "train.wrapper.direct_weight=1e4",
        "dataset.readers.0.pronoun=it",
    ],
)
def test_each_option_changes_trained_weights(gzoo, distill_command, distilled_dir, override):
    gzoo(*distill_command, override, "--work-dir", "run")
    actual, default = (load_last_checkpoint(work_dir)["state_dict"] for work_dir in ("run", distilled_dir))
    key = "neck.0.bank.features" if "fifo" in override else "fusion.visual.weight"
    assert not actual[key].equal(default[key])


def test_distillation_rejects_incompatible_head_and_dataset(gzoo, distill_command):
    assert "needs TOISTHead, with PrototypeSwap" in gzoo.expect_error(
        *distill_command, "model.head.type=CenterPointHead"
    )
    assert "needs a task and a pronoun" in gzoo.expect_error(*distill_command, "--dataset", "refcoco")


def test_ema_weights_are_saved_and_evaluated(gzoo, shapes):
    command = [
        "train",
        "toist_tiny_shapes",
        "--data-root",
        shapes,
        "--work-dir",
        "run",
        "--resume",
        "-o",
        "train.ema=0.75",
    ]
    gzoo(*command, "--max-iters", 1)
    before = load_last_checkpoint("run")["state_dict"]
    gzoo(*command, "--max-iters", 2)
    after = load_last_checkpoint("run")
    for key in ("head.decoder.box.0.weight", "backbone.body.bn1.running_mean"):
        assert not before[key].equal(after["training"]["live"][key])
        torch.testing.assert_close(after["state_dict"][key], 0.75 * before[key] + 0.25 * after["training"]["live"][key])
    gzoo("test", "run", "--split", "val", "--json", "val.json")
    assert read_json("val.json") == pytest.approx(read_json("run/metrics.json"), abs=1e-3)


@pytest.mark.slow
def test_stages_are_validated_first_and_not_repeated(gzoo, shapes):
    command = ["train", "toist-distill_tiny_shapes", "--data-root", shapes, "--work-dir", "run", "--max-iters", 1]
    assert "Did you mean 'cluster_weight'" in gzoo.expect_error(*command, "-o", "train.wrapper.cluster_wieght=1")
    assert "No stage of" in gzoo.expect_error("train", "toist_r101_cocotasks", "-o", "model.neck.clusters=2")
    assert not list(Path().iterdir())
    gzoo(*command)
    for path in Path("run").glob("*.pth"):
        path.unlink()
    assert "earlier run's checkpoints" in gzoo.expect_error(*command)
    assert gzoo(*command, "--resume").err.count("is already at step 1") == 2


def test_builtin_stages_share_width_image_and_dataset():
    for name in catalog.list_config_files():
        config = load_config(name)
        for stage in (load_config(stage.config) for stage in config.stages[:-1]):
            assert (stage.model.width, stage.model.image, stage.dataset) == (
                config.model.width,
                config.model.image,
                config.dataset,
            )


@pytest.mark.slow
def test_paper_config_runs_four_stages_in_order(gzoo, shapes, small_bert):
    """Use the paper's configs with small components, and without its pretrained checkpoint."""
    overrides = [
        "train.weights=None",
        "model.width=32",
        "model.image.size=64",
        "model.backbone.model_name=resnet18.a1_in1k",
        f"model.prompt_encoder.model_name={small_bert}",
        "model.prompt_encoder.max_tokens=64",
        "model.head.num_queries=8",
        "model.neck.bank_size=8",
        "train.batch_size=2",
        "train.texts_per_image=4",
        "train.workers=0",
        "test.workers=0",
    ]
    gzoo(
        "train",
        "toist-distill_r101_cocotasks",
        "--data-root",
        shapes,
        "--work-dir",
        "run",
        "--max-iters",
        2,
        "-o",
        *overrides,
    )
    student, final = (
        load_last_checkpoint("run/stages/toist-student_r101_cocotasks")["state_dict"],
        load_last_checkpoint("run"),
    )
    detector = {key: value for key, value in final["state_dict"].items() if "mask_head" not in key}
    torch.testing.assert_close(detector, {key: student[key] for key in detector}, atol=0, rtol=0)
    assert all("mask_head" in key for key in final["training"]["live"])
    assert "mask_map" in read_json("run/metrics.json")


@pytest.mark.slow
def test_bank_is_equal_across_ranks(distill_command):
    Path("save_bank.py").write_text(
        "import os, torch\n"
        "from mmengine.hooks import Hook\n"
        "from mmengine.registry import HOOKS\n"
        "@HOOKS.register_module()\n"
        "class SaveBankHook(Hook):\n"
        "    def after_train(self, runner):\n"
        "        torch.save(runner.model.module.swap.state_dict(), f'bank{os.environ[\"RANK\"]}.pt')\n"
    )
    run_processes(*distill_command[1:], "custom_hooks=SaveBankHook", "--plugin", "save_bank.py", "--work-dir", "run")
    first, second = (torch.load(f"bank{rank}.pt") for rank in (0, 1))
    assert first["bank.count"].sum() > 0
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.slow
def test_stage_restarts_when_upstream_stage_advances(gzoo, shapes, distilled_dir):
    command = ["train", "toist-distill_tiny_shapes", "--data-root", shapes, "--work-dir", "run", "--device", "cpu"]
    gzoo(*command, "--max-iters", 1, "-o", *OPTIONS)
    assert "starts again" in gzoo(*command, "--resume", "-o", *OPTIONS).err
    torch.testing.assert_close(
        load_last_checkpoint("run")["state_dict"], load_last_checkpoint(distilled_dir)["state_dict"], atol=0, rtol=0
    )
    assert Path("run/superseded-1.pth").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dataset", "refcoco"], "NounCaptions requires a task dataset"),
        (["-o", "dataset.readers.0.pronoun=anything"], "needs a task and a pronoun"),
        (["-o", "train.wrapper.teacher=mine.pth"], "comes from an earlier stage"),
    ],
)
def test_later_stage_errors_are_raised_before_training(gzoo, shapes, options, message):
    assert message in gzoo.expect_error("train", "toist-distill_tiny_shapes", "--data-root", shapes, *options)
    assert not list(Path().iterdir())
