"""Readers of referring expressions, on published and user-written annotation files."""

import json
import pickle
import shutil
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

from grounding_zoo import ZooError
from grounding_zoo.configuration.loader import ConfigOverrides, load_config
from grounding_zoo.data.readers import JSONLines, MDETRJson, Refer, TransVGLists
from grounding_zoo.data.source import DataSource
from grounding_zoo.registry import READERS, build
from grounding_zoo.structures.mask_files import ObjectMask
from tests.helpers import Payload


def list_expressions(samples):
    return [(s.image.name, c.text.string, c.referents[0].box) for s in samples for c in s.captions]


def load_source(dataset, root):
    return DataSource(load_config("lgfpn_tiny_shapes", ConfigOverrides(dataset=dataset, data_root=root)).dataset)


def write_refer(root, refs, raw=None):
    directory = root / "refcoco"
    directory.mkdir(exist_ok=True)
    images = [{"id": 7, "file_name": "a.jpg", "width": 64, "height": 48}]
    annotations = [{"id": 3, "image_id": 7, "bbox": [1.5, 2, 10, 20]}]
    (directory / "instances.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    (directory / "refs(unc).p").write_bytes(raw or pickle.dumps(refs, protocol=2))
    return Refer(root, "refcoco", "unc")


def make_ref(split="train", sent="a cup", **changes):
    return {"ref_id": 1, "ann_id": 3, "image_id": 7, "split": split, "sentences": [{"sent": sent}], **changes}


def test_refer_transvg_and_mdetr_read_same_sample(tmp_path):
    (tmp_path / "unc").mkdir()
    torch.save([("a.jpg", "3.pth", np.array([1.5, 2, 10, 20]), "a cup", [])], tmp_path / "unc/unc_train.pth")
    image = {"id": 0, "original_id": 7, "file_name": "a.jpg", "width": 64, "height": 48, "caption": "a cup"}
    mdetr = {"images": [image], "annotations": [{"id": 0, "image_id": 0, "bbox": [1.5, 2, 10, 20]}]}
    (tmp_path / "finetune_refcoco_train.json").write_text(json.dumps(mdetr))
    for reader in (write_refer(tmp_path, [make_ref()]), TransVGLists(tmp_path, "unc"), MDETRJson(tmp_path, "refcoco")):
        assert list_expressions(reader.read("train")) == [("a.jpg", "a cup", (1.5, 2, 11.5, 22))]
    assert list_expressions(TransVGLists(tmp_path, "unc", "xyxy").read("train"))[0][2] == (1.5, 2, 10, 20)


@pytest.mark.parametrize("dataset", ["refcoco", "refcoco+", "refcocog", "referit"])
@pytest.mark.parametrize("split", ["train", "val"])
def test_synthetic_scenes_match_across_formats(shapes, dataset, split):
    first, *others = (
        build(READERS, entry, shapes).read(split) for entry in load_source(dataset, shapes).config.readers
    )
    assert others and all(list_expressions(other) == list_expressions(first) for other in others)
    assert all(sample.image.is_file() for samples in (first, *others) for sample in samples)
    if dataset == "refcocog":
        assert list_expressions(load_source("jsonl", shapes).read(split)) == list_expressions(first)


def test_data_source_selects_present_format(shapes, tmp_path):
    shutil.copytree(shapes / "mdetr_annotations", tmp_path / "OpenSource")
    assert isinstance(load_source("refcoco", tmp_path).reader, MDETRJson)
    with pytest.raises(ZooError, match=r"24 of the 24 images .* are missing: .*and 21 more"):
        load_source("refcoco", tmp_path).read_and_validate("train")


@pytest.mark.parametrize(
    ("dataset", "counts"),
    [
        ("refcoco", {"train": (46, 345), "val": (4, 38), "testA": (1, 12), "testB": (4, 29), "test": (5, 41)}),
        ("refcoco+", {"train": (46, 325), "val": (4, 39), "testA": (1, 11), "testB": (4, 30)}),
        ("refcocog", {"val": (3, 15), "test": (7, 20)}),
    ],
)
def test_real_splits_have_documented_sizes(fixture_directory, dataset, counts):
    data = load_source(dataset, fixture_directory / "data/coco")
    for split, expected in counts.items():
        samples = data.read_and_validate(split, with_masks=True)
        assert (len(samples), len(list_expressions(samples))) == expected


def test_real_masks_equal_pycocotools(fixture_directory):
    coco = COCO(fixture_directory / "data/coco/refcoco/instances.json")
    by_corner = {tuple(annotation["bbox"][:2]): annotation for annotation in coco.anns.values()}
    for sample in load_source("refcoco", fixture_directory / "data/coco").read("val"):
        for referent in sample.referents:
            np.testing.assert_array_equal(referent.mask(sample.size), coco.annToMask(by_corner[referent.box[:2]]))


def test_refer_reads_python2_pickle_with_non_ascii_text(tmp_path):
    # What Python 2 writes: protocol 0, with byte strings.
    raw = (
        b"(lp0\n(dp1\nS'ann_id'\nI3\nsS'image_id'\nI7\nsS'split'\nS'train'\nsS'sentences'\n"
        b"(lp2\n(dp3\nS'sent'\nS'caf\\xc3\\xa9'\nsa(dp4\nS'sent'\nVna\xefve\nsasa."
    )
    assert [text for _, text, _ in list_expressions(write_refer(tmp_path, None, raw).read("train"))] == [
        "café",
        "naïve",
    ]


def test_refer_matches_ids_of_different_types(tmp_path):
    assert len(list_expressions(write_refer(tmp_path, [make_ref(ann_id="3", image_id=7.0)]).read("train"))) == 1


def test_refer_merges_test_splits(tmp_path):
    reader = write_refer(tmp_path, [make_ref(split, split) for split in ("testA", "testAB", "testBC", "val")])
    assert [text for _, text, _ in list_expressions(reader.read("testA"))] == ["testA", "testAB"]
    assert [text for _, text, _ in list_expressions(reader.read("testB"))] == ["testAB", "testBC"]
    assert len(list_expressions(reader.read("test"))) == 3


def test_annotation_files_cannot_run_code(tmp_path):
    marker = tmp_path / "marker"
    (tmp_path / "unc").mkdir()
    torch.save([Payload(marker)], tmp_path / "unc/unc_train.pth")
    for reader in (write_refer(tmp_path, [Payload(marker)]), TransVGLists(tmp_path, "unc")):
        with pytest.raises(ZooError, match="could run code"):
            reader.read("train")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (pickle.dumps([make_ref()], protocol=2)[:-9], r"Cannot read .*refs\(unc\).p as a pickle"),
        (pickle.dumps([make_ref(ann_id=4)]), "ref 1: its image or its object is not in instances.json"),
    ],
)
def test_refer_names_cause_of_invalid_refs_file(tmp_path, raw, message):
    with pytest.raises(ZooError, match=message):
        write_refer(tmp_path, None, raw).read("train")


def read_lines(directory, content):
    (directory / "train.jsonl").write_bytes(content.encode())
    return JSONLines(directory).read("train")


RECORDS = st.fixed_dictionaries(
    {
        "image": st.sampled_from(["a.jpg", "b c.png", "猫.jpg"]),
        "text": st.text(min_size=1).map(str.strip).filter(bool),
        "box": st.tuples(st.integers(0, 9), st.floats(0, 9), st.integers(10, 99), st.floats(10, 99)),
    }
)


@given(st.lists(RECORDS, min_size=1), st.sampled_from(["\n", "\r\n", "\n \n"]), st.sampled_from(["", "\ufeff"]))
def test_jsonl_accepts_bom_and_any_line_ending(tmp_path_factory, written, newline, byte_order_mark):
    content = byte_order_mark + newline.join(json.dumps(record, ensure_ascii=False) for record in written)
    expected = sorted(
        ((record["image"], normalize("NFC", record["text"]), record["box"]) for record in written),
        key=lambda row: row[0],
    )
    assert list_expressions(read_lines(tmp_path_factory.mktemp("lines"), content)) == expected


def test_jsonl_merges_equivalent_image_paths(tmp_path):
    lines = [{"image": name, "text": "it", "box": [0, 0, 5, 5]} for name in ("i/a.jpg", "./i/a.jpg", "i\\a.jpg")]
    (sample,) = read_lines(tmp_path, "\n".join(map(json.dumps, lines)))
    assert (sample.image, len(sample.captions)) == (tmp_path / "i/a.jpg", 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"image": "a.jpg", "text": "it"}', "'box' is missing"),
        ('{"image": "a.jpg", "text": " ", "box": [0, 0, 5, 5]}', "'text' must be a string that is not empty"),
        ('{"image": "a.jpg", "text": "it", "box": [20, 20, 5, 5]}', "must be x1, y1, x2, y2"),
        ('{"image": "a.jpg", "text": "it", "box": [0.1, 0.1, 0.5, 0.5]}', "give it in pixels"),
        ('{"image": "a.jpg", "text": "it", "box": [0, 0, 5]}', "four numbers"),
        ('{"image": "a.jpg", "text": "it", "box": "1234"}', "four numbers"),
        ('{"image": "a.jpg", "text": "it", "box": [0, 0, 5, NaN]}', "not finite"),
        ("{'image': 'a.jpg'}", "not one JSON object"),
        ("[1, 2]", "not one JSON object"),
    ],
)
def test_jsonl_rejects_invalid_line_by_number(tmp_path, line, message):
    with pytest.raises(ZooError, match=f"train.jsonl, line 2: .*{message}"):
        read_lines(tmp_path, f"\n{line}\n")


@pytest.mark.parametrize(("mode", "value"), [("L", 1), ("L", 255), ("RGB", (128, 0, 0)), ("RGBA", "white"), ("P", 3)])
def test_jsonl_reads_mask_files_of_any_mode(tmp_path, mode, value):
    image = Image.new(mode, (6, 4))
    image.paste(value, (1, 1, 3, 4))
    if mode == "P":
        image.putpalette([0, 0, 0] + [128] * 9)
    image.save(tmp_path / "m.png")
    (sample,) = read_lines(tmp_path, '{"image": "a.jpg", "text": "it", "box": [1, 1, 3, 4], "mask": "m.png"}')
    assert sample.referents[0].mask((4, 6)).nonzero()[1].tolist() == [1, 2] * 3
    with pytest.raises(ZooError, match="is 6x4, but its image is 8x8"):
        sample.referents[0].mask((8, 8))


@pytest.mark.parametrize(
    ("name", "mode", "value"), [("m.jpg", "L", 100), ("m.webp", "L", 255), ("m.png", "RGBA", "black")]
)
def test_gray_lossy_and_black_masks_keep_area(tmp_path, name, mode, value):
    image = Image.new(mode, (64, 64))
    image.paste(value, (10, 10, 30, 30))
    image.save(tmp_path / name)
    (sample,) = read_lines(tmp_path, f'{{"image": "a.jpg", "text": "it", "box": [1, 1, 3, 4], "mask": "{name}"}}')
    assert sample.referents[0].mask((64, 64)).sum() == 400


def test_object_mask_reads_palette_colors_not_indices(tmp_path):
    image = Image.new("P", (3, 1), 1)
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.putpixel((0, 0), 0)
    image.save(tmp_path / "m.png")
    assert ObjectMask(tmp_path / "m.png").decode((1, 3)).tolist() == [[True, False, False]]


def test_data_check_reports_all_errors(gzoo, scene):
    shutil.copy(scene, "a.jpg")
    Path("broken.jpg").write_bytes(scene.read_bytes()[:900])
    line = '{{"image": "{}", "text": "it", "box": [{}, 5, 900, 20]}}\n'.format
    Path("train.jsonl").write_text(line("a.jpg", 800) + line("broken.jpg", 0) + line("gone.jpg", 0))
    Path("val.jsonl").write_text(line("a.jpg", 0))
    outcome = gzoo.run("data", "check", "lgfpn_tiny_shapes", "--dataset", "jsonl")
    assert outcome.code == 2
    assert "train and val share 1 images: a.jpg" in outcome.out
    for problem in ("1 boxes outside their image", "broken.jpg", "1 missing images: gone.jpg"):
        assert problem in outcome.err


def test_data_check_accepts_valid_data(gzoo, shapes):
    assert "No other problems found" in gzoo("data", "check", "lgfpn_r101_refcoco", "--data-root", shapes).out


def test_data_check_suggests_fixes_for_custom_data(gzoo, scene):
    Path("mine").mkdir()
    lines = [{"image": str(scene), "text": "it", "box": [50 + n, 50, 9.5, 9]} for n in range(30)]
    Path("mine/train.jsonl").write_text("\n".join(map(json.dumps, lines)))
    check = "data", "check", "lgfpn_tiny_shapes"
    assert "Add --dataset jsonl" in gzoo.expect_error(*check, "--data-root", "mine")
    assert "Pass it as --data-root" in gzoo.expect_error(*check, "--dataset", "mine")
    message = gzoo.expect_error(*check, "--dataset", "jsonl", "--data-root", "mine")
    assert message.count("not x, y, width, height") == 3 and "27 more similar errors" in message
