"""Writes narratives about the scenes, as Panoptic Narrative Grounding and as Flickr30k Entities."""

import json
import random
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grounding_zoo.data.synthetic.expressions import DESCRIPTIONS, list_expressions
from grounding_zoo.data.synthetic.narratives import Mention, generate_narrative
from grounding_zoo.data.synthetic.scenes import Scene
from grounding_zoo.data.synthetic.writers.coco_panoptic import FIRST_THING_ID, LOWER_ID, UPPER_ID
from grounding_zoo.data.synthetic.writers.referring import format_file_name

NARRATIVES_PER_SCENE = 2


def write_narrative_files(root: Path, split: str, scenes: Sequence[Scene]) -> None:
    records = []
    for scene in scenes:
        rng = random.Random(scene.seed)
        narratives = [
            generate_narrative(scene.id, _sample_mentions(scene, rng), rng) for _ in range(NARRATIVES_PER_SCENE)
        ]
        records += narratives
        _write_entities(root, scene, narratives)
    (root / "annotations" / f"png_coco_{split}2017.json").write_text(json.dumps(records))
    (root / f"flickr30k/{split}.txt").write_text("".join(f"{scene.id}\n" for scene in scenes))


def _sample_mentions(scene: Scene, rng: random.Random) -> list[Mention]:
    """Sample three single objects, a plural if the scene has one, and a stuff region."""
    segments = list(enumerate(scene.objects, FIRST_THING_ID))
    singles = [
        (rng.choice(list_expressions(scene_object, scene.objects)), [segment_id])
        for segment_id, scene_object in rng.sample(segments, 3)
    ]
    groups = defaultdict(list)
    for attributes in (*DESCRIPTIONS, ("color",)):
        for segment_id, scene_object in segments:
            words = [getattr(scene_object, name) for name in attributes]
            if "shape" not in attributes:
                words.append("shape")
            groups[f"the {' '.join(words)}s"].append(segment_id)
    plurals = [(words, ids) for words, ids in groups.items() if len(ids) > 1]
    stuff = rng.choice([(f"the {scene.upper}", [UPPER_ID]), (f"the {scene.lower}", [LOWER_ID])])
    return [*singles, *rng.sample(plurals, min(1, len(plurals))), stuff]


def _write_entities(root: Path, scene: Scene, narratives: Sequence[dict[str, Any]]) -> None:
    """Write a scene as Flickr30k Entities. Each phrase is a separate chain. As in that dataset, stuff has no box."""
    chains = defaultdict(list)
    lines = []
    chain_id = 0
    for narrative in narratives:
        words = []
        for chunk in narrative["segments"]:
            if chunk["noun"]:
                chain_id += 1
                words.append(f"[/EN#{chain_id}/other {chunk['utterance']}]")
            else:
                words.append(chunk["utterance"])
            for segment_id in chunk["segment_ids"]:
                chains[int(segment_id)].append(f"<name>{chain_id}</name>")
        lines.append(" ".join(words) + "\n")
    objects = [
        f"<object>{''.join(chains[segment_id])}<bndbox><xmin>{item.x + 1}</xmin><ymin>{item.y + 1}</ymin>"
        f"<xmax>{item.x + item.side + 1}</xmax><ymax>{item.y + item.side + 1}</ymax></bndbox></object>"
        for segment_id, item in enumerate(scene.objects, FIRST_THING_ID)
    ]
    size = f"<size><width>{scene.width}</width><height>{scene.height}</height></size>"
    for directory in ("Sentences", "Annotations", "flickr30k-images"):
        (root / "flickr30k" / directory).mkdir(parents=True, exist_ok=True)
    (root / f"flickr30k/Sentences/{scene.id}.txt").write_text("".join(lines))
    (root / f"flickr30k/Annotations/{scene.id}.xml").write_text(f"<annotation>{size}{''.join(objects)}</annotation>")
    shutil.copyfile(root / "train2014" / format_file_name(scene), root / f"flickr30k/flickr30k-images/{scene.id}.jpg")
