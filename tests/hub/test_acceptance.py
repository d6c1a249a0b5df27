"""The pretrained models' targets on real data. They take hours on a CPU, most of it in SAM."""

import re
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY, read_json

pytestmark = pytest.mark.acceptance


def evaluate_model(gzoo, *arguments):
    output = gzoo("test", *arguments, "--json", "metrics.json").out
    with gzoo.capsys.disabled():
        print(output)
    return read_json("metrics.json")


def average_over_splits(gzoo, metric, sentence_counts, *arguments):
    values = {split: evaluate_model(gzoo, *arguments, "--split", split)[metric] for split in sentence_counts}
    return sum(values[split] * count for split, count in sentence_counts.items()) / sum(sentence_counts.values())


@pytest.mark.parametrize(
    ("dataset", "sentence_counts", "target"),
    [("refcoco", {"val": 537, "test": 658}, 85), ("refcoco+", {"val": 534, "test": 643}, 70)],
)
def test_ranker_reaches_box_target(gzoo, fixture_directory, dataset, sentence_counts, target):
    options = "--dataset", dataset, "--data-root", fixture_directory / "data/refcoco-eval"
    assert average_over_splits(gzoo, "acc@0.5", sentence_counts, "ranker_siglip", *options) >= target


def test_ranker_rejects_absent_classes_and_answers_real_sentences(fixture_directory):
    script = REPOSITORY / "projects/ranker/evaluate_rejection.py"
    command = [sys.executable, script, "ranker_siglip", fixture_directory / "data/refcoco-eval"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    refcoco, refcoco_plus, absent, _ = map(float, re.findall(r"([\d.]+)%", output))
    assert min(refcoco, refcoco_plus) >= 95 and absent >= 85


def test_ranker_reaches_mask_target(gzoo, fixture_directory):
    arguments = "ranker_siglip", "--masks", "--data-root", fixture_directory / "data/coco"
    assert average_over_splits(gzoo, "mask_miou", {"train": 345, "val": 38, "test": 41}, *arguments) >= 65


@pytest.mark.parametrize(("options", "target"), [([], 40), (["--masks"], 45)])
def test_matcher_reaches_target(gzoo, fixture_directory, options, target):
    metrics = evaluate_model(gzoo, "matcher_dinov2", "--data-root", fixture_directory / "data/coco", *options)
    assert metrics["miou"] >= target
