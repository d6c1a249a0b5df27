"""Video files in ``gzoo predict`` and in the Inferencer."""

import gc
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from grounding_zoo import Inferencer, ZooError, save_video
from tests.helpers import read_json

FRAME_COUNT = 6
TEXT = "the red circle"


def write_video(path, frame_count=FRAME_COUNT, fps=12):
    """Write frames that turn from blue to red."""
    writer = cv2.VideoWriter(str(Path(path).absolute()), cv2.VideoWriter.fourcc(*"MJPG"), fps, (80, 48))
    for red in np.linspace(0, 255, frame_count):
        writer.write(np.full((48, 80, 3), (255 - red, 0, red), np.uint8))
    writer.release()
    return path


def read_video(path):
    capture = cv2.VideoCapture(str(path))
    frames = []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.stack(frames), capture.get(cv2.CAP_PROP_FPS)


@pytest.fixture(scope="module")
def inferencer(checkpoint):
    return Inferencer(checkpoint)


def test_video_results_equal_those_of_its_frames(inferencer):
    frames, _ = read_video(write_video("clip.avi"))
    results = inferencer("clip.avi", TEXT)
    assert [(result.name, result.frame) for result in results] == [("clip.avi", index) for index in range(FRAME_COUNT)]
    assert [result[0].box for result in results] == [result[0].box for result in inferencer(frames, TEXT)]
    for index in (4, 0, 5):
        np.testing.assert_array_equal(results[index].image, frames[index])


def test_video_results_hold_no_frames(inferencer):
    results = inferencer(write_video("clip.avi", 30), TEXT)
    images = [item for item in gc.get_objects() if type(item) is Image.Image and item.size == (80, 48)]
    assert len(results) == 30 and len(images) < 3


def test_texts_are_encoded_once_for_all_frames(inferencer):
    calls = []
    with inferencer.model.prompt_encoder.register_forward_hook(lambda *_: calls.append(1)):
        inferencer(write_video("clip.avi"), "a text that no other test uses")
    assert len(calls) == 1


def test_predict_writes_annotated_video_and_frame_records(gzoo, checkpoint, scene):
    video = write_video("vidéo 100%d.AVI")
    for _ in range(2):  # the second call replaces its earlier output
        gzoo("predict", checkpoint, video, scene, "--text", TEXT, "--json", "records.json", "--out-dir", "out")
    assert [record.get("frame") for record in read_json("records.json")] == [*range(FRAME_COUNT), None]
    assert {path.name for path in Path("out").iterdir()} == {"vidéo 100%d.pred.mp4", f"{scene.stem}.pred.png"}
    frames, fps = read_video("out/vidéo 100%d.pred.mp4")
    assert (len(frames), fps) == (FRAME_COUNT, 12)
    first, last = (np.median(frames[index, :200], axis=(0, 1)) for index in (0, -1))
    assert first.argmax() == 2 and last.argmax() == 0


def test_save_video_keeps_finished_frames_and_existing_file(inferencer):
    def interrupt_after_two_frames():
        yield from inferencer(write_video("clip.avi"), TEXT)[:2]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save_video(interrupt_after_two_frames(), "out.mp4")
    with pytest.raises(ZooError, match="exists"):
        save_video(inferencer.stream("clip.avi", TEXT), "out.mp4")
    assert len(read_video("out.mp4")[0]) == 2


def test_unreadable_video_names_its_cause(gzoo, checkpoint):
    Path("empty.mp4").touch()
    Path("text.mov").write_text("not a video")
    for name, cause in (("empty.mp4", "is empty"), ("text.mov", "as a video"), ("missing.mkv", "does not exist")):
        assert cause in gzoo.expect_error("predict", checkpoint, name, "--text", TEXT)


def test_truncated_video_is_reported(gzoo, checkpoint):
    content = Path(write_video("clip.avi", 60)).read_bytes()
    Path("clip.avi").write_bytes(content[: len(content) // 2])
    assert "may be truncated" in gzoo("predict", checkpoint, "clip.avi", "--text", TEXT, "--json", "records.json").err
