"""The readers of annotations without images, and the rule-generated phrases."""

import gzip
import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grounding_zoo import ZooError
from grounding_zoo.data.readers import LayoutLines, Refer, ReferLayouts
from grounding_zoo.data.rule_phrases import describe_objects
from grounding_zoo.structures.sample import Region


def write_records(name, *records):
    with gzip.open(f"{name}.jsonl.gz", "wt") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def make_record(image_id, category, sentence, ann_id=1):
    objects = [
        {"id": 1, "category": category, "bbox": [10, 20, 30, 40], "iscrowd": 0},
        {"id": 2, "category": category, "bbox": [0, 0, 90, 90], "iscrowd": 1},
    ]
    expressions = [{"sentence": sentence, "ann_id": ann_id}]
    return {"image_id": image_id, "width": 100, "height": 90, "objects": objects, "expressions": expressions}


def test_layout_lines_merge_datasets_by_image_without_crowds():
    write_records("refcoco_val", make_record(7, "dog", "left dog"))
    write_records("refcoco+_val", make_record(7, "dog", "brown dog"))
    (sample,) = LayoutLines(Path()).read("val")
    assert sample.proposals == (Region((10, 20, 40, 60), label="dog"),) and sample.size == (90, 100)
    assert [caption.text.string for caption in sample.captions] == ["left dog", "brown dog"]


def test_generated_phrases_have_target_only_if_class_is_present():
    write_records(
        "refcoco_train", *(make_record(index, name, f"my {name}") for index, name in enumerate(["dog", "cup"]))
    )
    samples = LayoutLines(Path()).read("train")
    assert samples == LayoutLines(Path()).read("train")
    outcomes = {
        (sample.proposals[0].label in caption.text.string, bool(caption.referents[0].regions))
        for sample in samples
        for caption in sample.captions
    }
    assert outcomes == {(True, True), (False, False)}


def test_layout_lines_name_invalid_line_and_file():
    write_records("refcoco_val", make_record(1, "dog", "dog"), make_record(2, "dog", "dog", ann_id=9))
    with pytest.raises(ZooError, match="line 2: the ann_id 9"):
        LayoutLines(Path()).read("val")
    Path("refcoco_val.jsonl.gz").write_text("{}")
    with pytest.raises(ZooError, match="not gzip-compressed"):
        LayoutLines(Path()).read("val")


def test_refer_layouts_equal_layout_lines_on_real_annotations(fixture_directory):
    def describe(sample):
        texts = [(caption.text.string, caption.referents[0].regions) for caption in sample.captions]
        return sample.size, set(sample.proposals), set(texts)

    expected = {
        sample.image.name: sample for sample in LayoutLines(fixture_directory / "data/refcoco-layouts").read("testB")
    }
    samples = ReferLayouts(fixture_directory / "data/refcoco-eval").read("testB")
    assert len(samples) == len(Refer(fixture_directory / "data/refcoco-eval", "refcoco", "unc").read("testB"))
    shared = [sample for sample in samples if sample.image.name in expected]
    assert len(shared) > 30 and all(describe(sample) == describe(expected[sample.image.name]) for sample in shared)


@given(st.integers(0, 2**16), st.integers(1, 6))
def test_position_phrases_refer_to_extreme_object(seed, count):
    rng = random.Random(seed)
    corners = [(rng.uniform(0, 90), rng.uniform(0, 40)) for _ in range(count)]
    regions = [Region((x, y, x + 10, y + 10), label="cup") for x, y in corners]
    class_caption, *captions = describe_objects(regions, (50, 100), rng)
    assert class_caption.referents[0].regions == tuple(regions)
    extremes = {
        "left": (min, 0),
        "right": (max, 0),
        "top": (min, 1),
        "upper": (min, 1),
        "bottom": (max, 1),
        "lower": (max, 1),
    }
    for caption in captions:
        for word, (select, axis) in extremes.items():
            if word in caption.text.string:
                assert caption.referents[0].box[axis] == select(corner[axis] for corner in corners)
