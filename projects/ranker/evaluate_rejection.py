"""Measures how often a model, at its default threshold, rejects absent classes and answers real sentences.

    python projects/ranker/evaluate_rejection.py MODEL DATA_ROOT

DATA_ROOT has RefCOCO and RefCOCO+ in the refer toolkit's layout, and their val and test splits are used. Each image
is asked for "the CLASS" with each of COCO's 80 classes. A class is absent if the image has no annotation of it.
"""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import typer

from grounding_zoo import Inferencer
from grounding_zoo.data.readers import Refer
from grounding_zoo.data.readers.layouts import read_objects
from grounding_zoo.structures.categories import COCO_THING_NAMES


def print_percentage(label: str, outcomes: Iterable[bool]) -> None:
    values = list(outcomes)
    print(f"{label}: {100 * fmean(values):.1f}% of {len(values):,}", flush=True)


def evaluate_rejection(model: str, data_root: Path) -> None:
    inferencer = Inferencer(model)
    for name in ("refcoco", "refcoco+"):
        reader = Refer(data_root, name, "unc")
        samples = [*reader.read("val"), *reader.read("test")]
        answered = []
        for sample in samples:
            texts = [caption.text.string for caption in sample.captions]
            found_texts = {found.text for found in inferencer(sample.image, texts)}
            answered += [text in found_texts for text in texts]
        print_percentage(f"{name} sentences that get a box", answered)

    regions_by_name = read_objects(reader.instances_file)
    outcomes: dict[bool, list[bool]] = {False: [], True: []}
    prompts = [f"the {name}" for name in COCO_THING_NAMES]
    for result in inferencer.stream([sample.image for sample in samples], prompts):
        present_names = {region.label for region in regions_by_name[Path(str(result.name)).name]}
        found_texts = {found.text for found in result}
        for name, prompt in zip(COCO_THING_NAMES, prompts, strict=True):
            outcomes[name in present_names].append(prompt in found_texts)
    print_percentage("absent classes that get no box", (not is_found for is_found in outcomes[False]))
    print_percentage("present classes that get a box", outcomes[True])


if __name__ == "__main__":
    typer.run(evaluate_rejection)
