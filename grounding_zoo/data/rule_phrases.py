"""Rule-generated English phrases about objects, from their classes and boxes alone."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from grounding_zoo.structures.sample import Caption, Referent, Region, Size
from grounding_zoo.structures.text import Text

CLASS_TEMPLATES = ("{}", "the {}", "a {}")
TEMPLATES_BY_RELATION = {
    "left": ("left {}", "{} on left", "the {} on the left", "leftmost {}", "{} far left"),
    "right": ("right {}", "{} on right", "the {} on the right", "rightmost {}", "{} far right"),
    "top": ("top {}", "{} on top", "the {} at the top", "upper {}"),
    "bottom": ("bottom {}", "{} at bottom", "the {} at the bottom", "lower {}"),
    "middle": ("middle {}", "{} in middle", "the {} in the center"),
    "largest": ("biggest {}", "the largest {}", "big {}", "closest {}"),
}
# An object this much smaller than the largest of its class is background, which position words do not count.
MIN_AREA_RATIO = 0.25
MIN_LARGEST_RATIO = 1.5
# The distance between two centers, as a fraction of the image's side, at which their order is unambiguous.
MIN_OFFSET = 0.1


def describe_class(name: str, regions: Sequence[Region], rng: random.Random) -> Caption:
    """Return a phrase such as "the cup" that refers to all of ``regions``, which may be none."""
    return Caption(Text.whole(rng.choice(CLASS_TEMPLATES).format(name)), (Referent(tuple(regions)),))


def describe_objects(regions: Sequence[Region], size: Size, rng: random.Random) -> list[Caption]:
    """Return a phrase for each class, and one for each object that its position or size identifies within its class.

    Args:
        regions: All objects of an image, with their labels.
        size: The image's height and width.
        rng: Selects the wording.
    """
    regions_by_class = defaultdict(list)
    for region in regions:
        regions_by_class[region.label].append(region)
    captions = []
    for name, members in regions_by_class.items():
        min_area = MIN_AREA_RATIO * max(map(_compute_area, members))
        salient = [region for region in members if _compute_area(region) >= min_area]
        captions.append(describe_class(name, salient, rng))
        for relation, region in _find_relations(salient, size):
            captions.append(Caption.expression(rng.choice(TEMPLATES_BY_RELATION[relation]).format(name), region))
    return captions


def _find_relations(regions: Sequence[Region], size: Size) -> Iterator[tuple[str, Region]]:
    if len(regions) < 2:
        return
    height, width = size
    for axis, side, first, last in ((0, width, "left", "right"), (1, height, "top", "bottom")):
        centers = [(region.box[axis] + region.box[axis + 2]) / 2 / side for region in regions]
        order = sorted(range(len(regions)), key=centers.__getitem__)
        is_first_unambiguous = centers[order[1]] - centers[order[0]] >= MIN_OFFSET
        is_last_unambiguous = centers[order[-1]] - centers[order[-2]] >= MIN_OFFSET
        if is_first_unambiguous:
            yield first, regions[order[0]]
        if is_last_unambiguous:
            yield last, regions[order[-1]]
        if axis == 0 and len(regions) == 3 and is_first_unambiguous and is_last_unambiguous:
            yield "middle", regions[order[1]]
    *_, second, largest = sorted(regions, key=_compute_area)
    if _compute_area(largest) >= MIN_LARGEST_RATIO * _compute_area(second):
        yield "largest", largest


def _compute_area(region: Region) -> float:
    x1, y1, x2, y2 = region.box
    return (x2 - x1) * (y2 - y1)
