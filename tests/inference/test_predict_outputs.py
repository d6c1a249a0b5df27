"""The files that gzoo predict, gzoo explain and --show-dir write, and those that they keep."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from grounding_zoo import Inferencer, ZooError
from grounding_zoo.inference.records import is_prediction_output
from grounding_zoo.inference.results import Result
from tests.helpers import make_random_image


@pytest.fixture
def default_sigint_handler():
    """Make SIGINT raise KeyboardInterrupt. A background shell job inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def raise_runtime_error():
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(
    ("interrupt", "expected_code"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), 130),
        (lambda: signal.raise_signal(signal.SIGTERM), 143),
        (raise_runtime_error, None),
    ],
    ids=["SIGINT", "SIGTERM", "error"],
)
@pytest.mark.usefixtures("default_sigint_handler")
def test_interrupted_predict_writes_finished_records(gzoo, checkpoint, monkeypatch, interrupt, expected_code):
    names = [f"{index}.png" for index in range(5)]
    for name in names:
        make_random_image(32, 32).save(name)
    get_records = Result.records

    def interrupt_fourth_image(result):
        if result.name == "3.png":
            interrupt()
        return get_records(result)

    monkeypatch.setattr(Result, "records", interrupt_fourth_image)
    previous_handler = signal.getsignal(signal.SIGTERM)
    exit_code = None
    with suppress(RuntimeError):
        exit_code = gzoo.run("predict", checkpoint, *names, "--text", "it", "--json", "records.json").code
    assert exit_code == expected_code
    assert [record["image"] for record in json.loads(Path("records.json").read_text())] == names[:3]
    assert signal.getsignal(signal.SIGTERM) == previous_handler


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("predict", ["--json", "file/records.json"], "Cannot write to file"),
        ("predict", ["--out-dir", "file/output"], "Cannot write to file"),
        ("predict", ["--json", "output", "--out-dir", "output"], "must be a file"),
        ("explain", ["--out-dir", "file"], "Cannot write to file"),
    ],
)
def test_unwritable_output_fails_before_the_model_is_loaded(gzoo, scene, command, options, message):
    Path("file").touch()
    assert message in gzoo.expect_error(command, "missing.pth", scene, "--text", "it", *options)


def test_json_replaces_only_previous_records(gzoo, checkpoint, scene):
    Path("config.json").write_text('{"model": {}}')
    assert "would overwrite" in gzoo.expect_error("predict", checkpoint, scene, "--text", "it", "--json", "config.json")
    assert Path("config.json").read_text() == '{"model": {}}'
    for text in ("first", "second"):
        gzoo("predict", checkpoint, scene, "--text", text, "--json", "records.json")
    assert [record["text"] for record in json.loads(Path("records.json").read_text())] == ["second"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"image": "a", "box": [], "mask": {}}, True),
        ({"image": "a", "label": "sky", "box": [], "mask": {}}, True),
        ({"image": "a", "text": "it", "box": []}, False),
        ({"image_id": 1, "bbox": []}, False),
        ("a", False),
    ],
)
def test_annotations_are_not_prediction_output(record, expected):
    assert is_prediction_output([record]) == expected


def test_visualization_does_not_replace_an_input(gzoo, checkpoint, tmp_path):
    make_random_image(32, 32).save("x.png")
    for name in ("x.pred.png", "x.explained.pred.png"):
        shutil.copy("x.png", name)
    Path("link").mkdir()
    Path("link/x.png").symlink_to(tmp_path / "x.explained.pred.png")
    gzoo("predict", checkpoint, "x.png", "x.pred.png", "--text", "it", "--out-dir", tmp_path)
    gzoo("explain", checkpoint, "link/x.png", "--text", "it", "--out-dir", ".")
    assert Path("x.pred.png").read_bytes() == Path("x.explained.pred.png").read_bytes() == Path("x.png").read_bytes()
    assert all(Path(name).is_file() for name in ("x-2.pred.png", "x.pred.pred.png", "x.explained-2.pred.png"))


def test_supports_are_validated_and_kept(gzoo, checkpoint_factory):
    model = checkpoint_factory("cyctr")
    make_random_image(64, 64).save("x.png")
    Image.fromarray(np.tri(64, dtype=bool)).save("x.pred.png")
    Image.new("L", (64, 64), 255).save("white.png")
    mask_content = Path("x.pred.png").read_bytes()
    gzoo("predict", model, "x.png", "--support", "x.png", "x.pred.png", "--out-dir", ".")
    assert Path("x.pred.png").read_bytes() == mask_content
    assert "not swapped" in gzoo.expect_error("predict", model, "x.png", "--support", "x.pred.png", "x.png")
    assert "white.png has no background" in gzoo.expect_error(
        "predict", model, "x.png", "--support", "x.png", "white.png"
    )

    inferencer = Inferencer(model)
    assert len(inferencer("x.png", support=[("x.png", np.ones((64, 64), bool))])) == 1
    with pytest.raises(ZooError, match="is a photograph"):
        inferencer("x.png", support=[("x.png", np.asarray(make_random_image(64, 64)))])


def test_show_dir_keeps_foreign_files(gzoo, checkpoint, scene):
    record = {"image": shutil.copy(scene, "a.jpg"), "text": "it", "box": [1, 1, 30, 30]}
    Path("test.jsonl").write_text(json.dumps(record))
    arguments = ["test", checkpoint, "--dataset", "test.jsonl", "--show-dir", "shown"]
    gzoo(*arguments)
    shutil.copy("shown/1_a.shown.png", "shown/renamed.shown.png")
    shutil.copy("shown/1_a.shown.png", "shown/7_stale.shown.png")
    for name in ("1_a.shown.png", "2_foreign.shown.png"):
        make_random_image(8, 8).save(f"shown/{name}")
    gzoo(*arguments)
    actual = {path.name: Image.open(path).size == (8, 8) for path in Path("shown").iterdir()}
    assert actual == {
        "1_a.shown.png": True,
        "2_foreign.shown.png": True,
        "1_a-2.shown.png": False,
        "renamed.shown.png": False,
    }
