"""``gzoo bench``, half precision and ``--compile``. No test asserts a duration."""

import shutil

import pytest
import torch

from grounding_zoo import Inferencer
from grounding_zoo.benchmarks.profiler import measure_workload
from grounding_zoo.benchmarks.runner import BenchmarkSpec
from grounding_zoo.benchmarks.timer import StageTimer
from grounding_zoo.configuration.loader import ConfigOverrides
from grounding_zoo.models.optimization import optimize_for_inference
from grounding_zoo.structures.inputs import Inputs, Support
from grounding_zoo.tasks import build_task
from tests.helpers import (
    HALF_DTYPES,
    PAPERS,
    build_tiny_model,
    make_inputs,
    make_random_image,
    read_json,
    record_output_dtypes,
)


def test_stage_timer_attributes_time_to_innermost_stage(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([0, 1, 3, 7, 15, 31]).__next__)
    timer = StageTimer(torch.device("cpu"))
    timer.restart()
    with timer.time_stage("outer"), timer.time_stage("inner"):
        pass
    assert timer.get_stage_seconds() == {"other": 1 + 16, "outer": 2 + 8, "inner": 4}


@pytest.mark.slow
def test_bench_times_each_workload_and_its_baseline_by_stage(gzoo, checkpoint, shapes):
    size_options = ["--calls", 2, "--images", 3, "--steps", 1]
    output = gzoo(
        "bench", checkpoint, "--data-root", shapes, *size_options, "--plain", "--profile", "--json", "times.json"
    ).out
    rows = {(row["work"], row["is_plain"]): row for row in read_json("times.json")}
    assert len(rows) == 6 and "speedup over plain" in output and "machine's peak" in output
    assert rows["test", False]["prompts"] == rows["test", True]["prompts"] == rows["test", True]["units"] > 3
    assert {"backbone", "fusion", "neck", "head", "data loader", "metrics"} <= rows["test", False]["stages"].keys()
    assert {"backward", "optimiser", "data loader"} <= rows["train", False]["stages"].keys()
    assert rows["predict", False]["prompts"] == 2 and rows["train", True]["precision"] == "fp32"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("paper", PAPERS)
def test_half_precision_predict_returns_boxes_and_scores_in_fp32(paper, precision):
    overrides = {"model.classes": "cityscapes"} if paper == "upsnet" else {}
    model = build_tiny_model(overrides, f"{paper}_tiny_shapes").eval()
    image = make_random_image(96, 128)
    inputs = make_inputs(model, (image, [] if paper == "upsnet" else ["the red circle"]))
    if build_task(model).uses_episodes:
        labels = (torch.arange(128) < 50).byte().expand(96, -1).numpy()
        inputs = Inputs.of(image, inputs.placements[0], supports=[[Support.of(image, inputs.placements[0], labels)]])
    with record_output_dtypes() as dtypes:
        (prediction,) = optimize_for_inference(model, precision).predict(inputs)
    assert dtypes - {torch.float32} == {HALF_DTYPES[precision]}
    tensors = [
        tensor for tensor in (prediction.canvas_boxes, prediction.scores, prediction.canvas_masks) if tensor is not None
    ]
    assert len(prediction.phrase) and all(
        tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in tensors
    )


@pytest.mark.slow
def test_compiled_model_matches_eager_model(checkpoint, scene):
    if not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    eager = Inferencer(checkpoint)(scene, "the red circle")[0]
    inferencer = Inferencer(checkpoint, compile=True)
    statistics = torch._dynamo.utils.counters["stats"]
    graph_count = statistics["unique_graphs"]
    operator_count = statistics["calls_captured"]
    compiled = inferencer(scene, "the red circle")[0]
    assert statistics["unique_graphs"] - graph_count >= 3, "the backbone, the fusion and the neck each compile"
    assert statistics["calls_captured"] - operator_count > 100
    assert (*compiled.box, compiled.score) == pytest.approx((*eager.box, eager.score), abs=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("is_plain", [False, True])
def test_train_workload_times_each_stage_of_the_training_step(shapes, is_plain):
    overrides = ConfigOverrides({"train.batch_size": 1}, data_root=shapes)
    spec = BenchmarkSpec("lgfpn_tiny_shapes", None, overrides, "cpu", steps=1)
    stages = measure_workload(spec, "train", is_plain).stages
    assert {"backbone", "prompt encoder", "fusion", "neck", "head", "backward", "optimiser"} <= stages.keys()
