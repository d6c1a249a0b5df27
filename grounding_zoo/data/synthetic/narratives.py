"""Rule-generated narratives in the format of Panoptic Narrative Grounding."""

import random
from collections.abc import Sequence
from typing import Any

Mention = tuple[str, Sequence[int]]
"""A phrase, and the ids of the segments that it refers to."""

OPENINGS = ("In this picture we can see", "In this image I can see", "Here we have", "This picture shows")
CONTINUATIONS = ("We can also see", "I can also see", "It also has", "And we have")


def generate_narrative(image_id: int, mentions: Sequence[Mention], rng: random.Random) -> dict[str, Any]:
    """Generate one record of a png_coco file. The mentions are shuffled, so their order does not identify them."""
    remaining = rng.sample(mentions, len(mentions))
    chunks: list[Mention] = []
    while remaining:
        count = rng.randint(1, 3)
        sentence, remaining = remaining[:count], remaining[count:]
        chunks.append((rng.choice(CONTINUATIONS if chunks else OPENINGS), ()))
        for index, mention in enumerate(sentence):
            remaining_count = len(sentence) - 1 - index
            chunks += [mention, ({0: ".", 1: "and"}.get(remaining_count, ","), ())]
    return {
        "image_id": str(image_id),
        "annotator_id": 0,
        "caption": " ".join(words for words, _ in chunks).replace(" ,", ",").replace(" .", "."),
        "segments": [
            {"utterance": words.lower(), "segment_ids": list(map(str, ids)), "noun": bool(ids), "plural": len(ids) > 1}
            for words, ids in chunks
        ],
    }
