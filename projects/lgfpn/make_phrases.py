"""Writes train.jsonl and val.jsonl for LG-FPN from a COCO 2014 directory that also has RefCOCO's annotations.

    python projects/lgfpn/make_phrases.py DATA_ROOT OUTPUT_DIRECTORY [LABELS.jsonl]...

Training has the RefCOCO and RefCOCO+ training sentences, rule-generated phrases about COCO's boxes, and the lines of
any LABELS files, which must be in OUTPUT_DIRECTORY. Validation has RefCOCO's other splits, whose images are not
trained on.
"""

import json
import os
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from grounding_zoo.data.readers import Refer
from grounding_zoo.data.readers.jsonl import RULE_GENERATED
from grounding_zoo.data.readers.layouts import read_objects
from grounding_zoo.data.rule_phrases import describe_objects
from grounding_zoo.io.files import read_text
from grounding_zoo.io.images import open_image
from grounding_zoo.structures.sample import Sample

# RefCOCO refers only to large objects, and a smaller one covers about one patch.
MIN_AREA_FRACTION = 0.015


def generate_samples(root: Path) -> Iterator[Sample]:
    """Yield each image with the rule-generated phrases that identify one large object."""
    rng = random.Random(0)
    for split in ("train2014", "val2014"):
        for name, regions in read_objects(root / "annotations" / f"instances_{split}.json").items():
            with open_image(root / split / name) as image:
                width, height = image.size
            captions = []
            for caption in describe_objects(regions, (height, width), rng):
                (referent,) = caption.referents
                x1, y1, x2, y2 = referent.box
                if len(referent.regions) == 1 and (x2 - x1) * (y2 - y1) >= MIN_AREA_FRACTION * width * height:
                    captions.append(caption)
            yield Sample(root / split / name, (height, width), tuple(captions))


def format_lines(samples: Iterable[Sample], output_directory: Path, source: str) -> list[str]:
    records = (
        {
            "image": os.path.relpath(sample.image, output_directory),
            "text": caption.text.string,
            "box": caption.referents[0].box,
            "source": source,
        }
        for sample in samples
        for caption in sample.captions
    )
    return list(map(json.dumps, records))


def main(root: Path, output_directory: Path, *label_files: Path) -> None:
    refcoco, refcoco_plus = (Refer(root, name, "unc") for name in ("refcoco", "refcoco+"))
    validation_samples = [sample for split in ("val", "test") for sample in refcoco.read(split)]
    validation_images = {sample.image for sample in validation_samples}
    generated_samples = (sample for sample in generate_samples(root) if sample.image not in validation_images)
    training_lines = [
        *format_lines(refcoco.read("train"), output_directory, "RefCOCO"),
        *format_lines(refcoco_plus.read("train"), output_directory, "RefCOCO+"),
        *format_lines(generated_samples, output_directory, RULE_GENERATED),
        *(line for path in label_files for line in read_text(path).split("\n") if line),
    ]
    validation_lines = format_lines(validation_samples, output_directory, "RefCOCO")
    output_directory.mkdir(parents=True, exist_ok=True)
    for split, lines in (("train", training_lines), ("val", validation_lines)):
        with (output_directory / f"{split}.jsonl").open("x", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
        print(f"{split}: {len(lines):,} phrases")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
