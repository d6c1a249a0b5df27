"""gzoo predict and the Inferencer."""

import json
import shutil
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor
from PIL.PngImagePlugin import PngInfo
from pycocotools.coco import COCO
from pycocotools.mask import decode

from grounding_zoo import Inferencer, ZooError
from grounding_zoo.visualization.instances import PALETTE, DrawnInstance, draw_instances
from tests.helpers import PAPERS, make_random_image, run_inference


@pytest.fixture(scope="module")
def inferencer(checkpoint):
    return Inferencer(checkpoint)


def test_records_are_in_prompt_order(gzoo, checkpoint, scene, inferencer):
    texts = ["the red circle", "[the square] left of [a triangle]"]
    gzoo("predict", checkpoint, scene, "--text", texts[0], "--text", texts[1], "--json", "out/r.json", "--out-dir", "p")
    records = json.loads(Path("out/r.json").read_text())
    assert records == inferencer(scene, texts).records()
    assert [record["phrase"] for record in records] == ["the red circle", "the square", "a triangle"]
    assert set(records[0]) == {"image", "text", "phrase", "score", "box"}
    assert Image.open(f"p/{scene.stem}.pred.png").width >= 512


def test_files_pil_images_and_arrays_agree(inferencer, scene):
    image = Image.open(scene)
    boxes = [inferencer(form, "the circle")[0].box for form in (scene, str(scene), image, np.asarray(image))]
    assert boxes == [boxes[0]] * 4


def test_threshold_filters_lower_scores(inferencer, scene):
    score = inferencer(scene, "the circle")[0].score
    assert [len(inferencer(scene, "the circle", threshold=threshold)) for threshold in (score, score + 1e-3)] == [1, 0]
    assert inferencer(scene, "the circle", threshold=1).draw().width == 512


def test_predict_reports_unreadable_image_and_continues(gzoo, checkpoint, scene):
    Path("in").mkdir()
    shutil.copy(scene, "in/写真 1.jpg")
    Image.open(scene).save("in/写真 1.png")
    Path("in/broken.jpg").write_text("no image")
    before = Path("in/写真 1.png").read_bytes()
    message = gzoo.expect_error("predict", checkpoint, "in", "--text", "it", "--out-dir", "in", "--json", "r.json")
    assert "1 of 3 images" in message and "broken.jpg" in message
    assert len(json.loads(Path("r.json").read_text())) == len(list(Path("in").glob("*.pred.png"))) == 2
    assert Path("in/写真 1.png").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "needs a text"),
        (["--text", ""], "empty"),
        (["--text", "[a"], "unbalanced"),
        (["--text", "a " * 300], "256"),
    ],
)
def test_predict_rejects_invalid_text(gzoo, checkpoint, scene, options, message):
    assert message in gzoo.expect_error("predict", checkpoint, scene, *options)


def test_inferencer_rejects_invalid_arguments(inferencer, checkpoint):
    with pytest.raises(ZooError, match="uint8"):
        inferencer(np.zeros((4, 4, 3)), "it")
    with pytest.raises(ZooError, match="does not exist"):
        inferencer("gone.jpg", "it")
    with pytest.raises(ZooError, match="Did you mean 'bf16'"):
        Inferencer(checkpoint, precision="bfloat16")


def test_draw_instances_box_position_and_color():
    visualization = draw_instances(
        Image.new("RGB", (128, 64)), ["[b]$x$ it"], [DrawnInstance(0, (7, 9), (32, 16, 96, 48), None)]
    )
    is_colored = (np.asarray(visualization) == ImageColor.getrgb(PALETTE[0])).all(-1)
    assert is_colored[128, [128, 384]].all() and is_colored[[64, 192], 256].all() and not is_colored[128, 256]
    assert is_colored[256:].any()


@pytest.mark.parametrize("paper", PAPERS)
def test_batched_inputs_match_single_calls(checkpoint_factory, shapes, paper):
    Path("in").mkdir()
    files = [Path(shutil.copy(path, "in")) for path in sorted(shapes.glob("train2014/*"))[:3]]
    inferencer = Inferencer(checkpoint_factory(paper), batch_size=2)
    single_results = [run_inference(inferencer, file) for file in files]
    for images in ("in", [files[0], Image.open(files[1]), np.asarray(Image.open(files[2]))], iter(files)):
        for actual, expected in zip(run_inference(inferencer, images), single_results, strict=True):
            np.testing.assert_allclose(
                [detection.box for detection in actual], [detection.box for detection in expected], atol=1e-2
            )
    assert [result.name for result in run_inference(inferencer, "in")] == list(map(str, files))
    assert run_inference(inferencer, []) == []
    assert len(run_inference(inferencer, np.stack([make_random_image(20, 30)] * 3))) == 3


def test_stream_is_lazy_and_skips_unreadable_files(checkpoint, scene):
    errors, images = [], iter([scene, "gone.jpg", scene, scene])
    results = Inferencer(checkpoint, batch_size=1).stream(images, "it", on_error=errors.append)
    assert next(results).name == str(scene) and not errors
    assert len(list(results)) == 2 and "gone.jpg" in str(errors[0])


def test_result_converts_to_coco_and_png(checkpoint_factory, scene):
    result = Inferencer(checkpoint_factory("toist"))(scene, "dig hole with something", threshold=0)
    ground_truth = COCO()
    ground_truth.dataset = {"info": {}, "images": [{"id": 7}], "categories": [{"id": 3}]}
    ground_truth.createIndex()
    loaded = ground_truth.loadRes(result.to_coco(7, {"dig hole with something": 3}))
    for record, detection in zip(loaded.loadAnns(loaded.getAnnIds(7, 3)), result, strict=True):
        x, y, width, height = record["bbox"]
        assert (x, y, x + width, y + height, record["score"]) == pytest.approx((*detection.box, detection.score))
        np.testing.assert_array_equal(decode(record["segmentation"]), detection.mask)
    with pytest.raises(ZooError, match="Unknown category"):
        result.to_coco(7, {"other": 1})
    assert Image.open(BytesIO(result._repr_png_())).size == result.draw().size


@pytest.mark.parametrize("paper", PAPERS)
def test_show_dir_replaces_only_previous_outputs(gzoo, checkpoint_factory, paper):
    Path("shown").mkdir()
    (metadata := PngInfo()).add_text("Software", "gzoo test --show-dir")
    make_random_image(8, 8).save("shown/9_old.shown.png", pnginfo=metadata)
    Path("shown/mine.png").touch()
    gzoo("test", checkpoint_factory(paper), "--show-dir", "shown", "--show-count", 2)
    assert [path.name[:2] for path in sorted(Path("shown").iterdir())] == ["1_", "2_", "mi"]
    assert Image.open(next(Path("shown").glob("1_*"))).width > 750


def test_show_dir_ranks_worst_first(gzoo, checkpoint, inferencer, scene):
    x1, y1, x2, y2 = inferencer(scene, "it")[0].box
    ious = {"half": 0.55, "right": 1, "wrong": 0.1, "poor": 0.3}
    boxes = {name: [x1, y1, x1 + iou * (x2 - x1), y2] for name, iou in ious.items()}
    lines = [{"image": shutil.copy(scene, f"{name}.jpg"), "text": "it", "box": box} for name, box in boxes.items()]
    Path("mine.jsonl").write_text("\n".join(map(json.dumps, lines)))
    gzoo("test", checkpoint, "--dataset", "mine.jsonl", "--show-dir", "shown")
    assert [path.name.split(".")[0] for path in sorted(Path("shown").iterdir())] == [
        "1_wrong",
        "2_poor",
        "3_half",
        "4_right",
    ]
