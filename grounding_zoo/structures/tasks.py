"""Tasks such as "dig hole with", and their noun captions (Sawatzky et al., CVPR 2019; TOIST)."""

from collections.abc import Sequence
from dataclasses import dataclass

from grounding_zoo.structures.text import Span, Text

COCO_TASKS = (
    "step on",
    "sit comfortably on",
    "place flowers in",
    "get potatoes out of fire with",
    "water plant with",
    "get lemon out of tea with",
    "dig hole with",
    "open bottle of beer with",
    "open parcel with",
    "serve wine with",
    "pour sugar with",
    "smear butter with",
    "extinguish fire with",
    "pound carpet with",
)
"""Task n's verb phrase is at index n - 1."""


@dataclass(frozen=True, slots=True)
class Task:
    """A task of task-oriented detection.

    Attributes:
        number: The task's number in the dataset, from 1.
        verb: Its verb phrase, such as "dig hole with".
    """

    number: int
    verb: str


@dataclass(frozen=True)
class NounCaption:
    """A caption with a clause for each preferred class, in order of appearance: "step on chair step on bench".

    Attributes:
        text: The caption, with one span for each clause. It is empty if no object is preferred.
        nouns: The character span of each clause's class name.
        clause: The clause index of each object.
    """

    text: Text
    nouns: tuple[Span, ...]
    clause: tuple[int, ...]

    @classmethod
    def from_labels(cls, verb: str, labels: Sequence[str], first_match: bool = False) -> NounCaption:
        """Build the caption of a task.

        Args:
            verb: The task's verb phrase.
            labels: The class name of each preferred object.
            first_match: Use the first substring match, as TOIST's authors do. "car" then matches "carpet".
        """
        names = list(dict.fromkeys(labels))
        string = " ".join(f"{verb} {name}" for name in names)
        spans = []
        nouns = []
        position = 0
        for name in names:
            clause = f"{verb} {name}"
            start = string.find(clause) if first_match else position
            noun_start = string.find(name) if first_match else position + len(verb) + 1
            spans.append((start, start + len(clause)))
            nouns.append((noun_start, noun_start + len(name)))
            position += len(clause) + 1
        return cls(Text(string, tuple(spans) or ((0, 0),)), tuple(nouns), tuple(map(names.index, labels)))
