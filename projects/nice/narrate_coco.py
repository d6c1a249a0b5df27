"""Write rule-generated narratives for COCO's panoptic images, in the layout of Panoptic Narrative Grounding.

    python projects/nice/narrate_coco.py COCO_ROOT OUTPUT_DIRECTORY

A narrative names each class in its image once. No person wrote it, and a score on it is no score on the
benchmark. The output directory links to COCO's images and annotations.
"""

import random
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import typer

from grounding_zoo.data.synthetic.narratives import Mention, generate_narrative
from grounding_zoo.io.files import read_json, write_json

NARRATIVES_PER_IMAGE = 2


def list_mentions(segments: list[dict[str, Any]], categories: dict[int, dict[str, Any]]) -> list[Mention]:
    by_class = defaultdict(list)
    for segment in segments:
        by_class[segment["category_id"]].append(segment["id"])
    mentions: list[Mention] = []
    for category_id, ids in by_class.items():
        name = re.sub(r"-(merged|other|stuff)", "", categories[category_id]["name"]).replace("-", " ")
        plural = "people" if name == "person" else re.sub(r"(s|ch|sh)$", r"\1e", name) + "s"
        mentions.append((f"the {plural if len(ids) > 1 else name}", ids))
    return mentions


def write_narratives(coco: Path, output_directory: Path) -> None:
    (output_directory / "annotations").mkdir(parents=True)
    rng = random.Random(0)
    for split in ("train2017", "val2017"):
        panoptic = read_json(coco / f"annotations/panoptic_{split}.json")
        categories = {category["id"]: category for category in panoptic["categories"]}
        records = [
            generate_narrative(annotation["image_id"], list_mentions(annotation["segments_info"], categories), rng)
            for annotation in panoptic["annotations"]
            for _ in range(NARRATIVES_PER_IMAGE if annotation["segments_info"] else 0)
        ]
        write_json(output_directory / f"annotations/png_coco_{split}.json", records)
        for name in (split, f"annotations/panoptic_{split}", f"annotations/panoptic_{split}.json"):
            (output_directory / name).symlink_to((coco / name).resolve())
        print(f"{split}: {len(records):,} rule-generated narratives")


if __name__ == "__main__":
    typer.run(write_narratives)
