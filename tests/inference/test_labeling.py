"""``gzoo data label``."""

import json
import shutil
from pathlib import Path

import pytest

from grounding_zoo import Inferencer
from grounding_zoo.data.readers import JSONLines

TEXTS = ["the red circle", "[a square] on [the grass]"]
OPTIONS = ["--text", TEXTS[0], "--text", TEXTS[1], "--out", "labels/train.jsonl"]


@pytest.fixture
def photos(scene):
    Path("photos").mkdir()
    for name in ("a.jpg", "b é.jpg"):
        shutil.copy(scene, f"photos/{name}")
    return "photos"


def test_labels_are_readable_and_marked_as_model_labelled(gzoo, checkpoint_factory, photos, scene):
    gzoo("data", "label", checkpoint_factory("nice"), photos, "photos/a.jpg", *OPTIONS)
    expected = Inferencer(checkpoint_factory("nice"))(scene, TEXTS)
    reader = JSONLines(Path("labels"))
    samples = reader.read("train")
    assert [sample.image.resolve() for sample in samples] == sorted(Path(photos).resolve().iterdir())
    assert reader.protocol == "6 texts are model-labelled"
    for caption, found in zip(samples[0].captions, expected, strict=True):
        (referent,) = caption.referents
        assert caption.text.string == found.phrase and referent.box == pytest.approx(found.box, abs=0.01)
        assert (referent.mask(found.mask.shape) == found.mask).all()
    assert json.loads(Path("labels/train.jsonl").read_text().splitlines()[0])["model"] == "nice_tiny_shapes"


def test_label_keeps_existing_file_and_labels_of_readable_images(gzoo, checkpoint, photos):
    Path("photos/broken.jpg").write_text("not an image")
    assert "1 of 3 images could not be read" in gzoo.expect_error("data", "label", checkpoint, photos, *OPTIONS)
    labels = Path("labels/train.jsonl").read_text()
    assert len(labels.splitlines()) == 6
    assert "exists" in gzoo.expect_error("data", "label", checkpoint, photos, *OPTIONS)
    assert Path("labels/train.jsonl").read_text() == labels


def test_label_writes_no_file_without_detections(gzoo, checkpoint, photos):
    assert "No phrase was found" in gzoo.expect_error("data", "label", checkpoint, photos, *OPTIONS, "--threshold", 1)
    assert not Path("labels").exists()
