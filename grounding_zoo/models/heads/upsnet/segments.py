"""Conversion of per-pixel channel indices to panoptic segments."""

from collections.abc import Sequence

import numpy as np

from grounding_zoo.structures.panoptic import ClassMap, Panoptic, Segment


def build_segments(
    channels: np.ndarray, semantic: ClassMap, instances: Sequence[Segment], use_vote: bool, stuff_area: int
) -> Panoptic:
    """Build the segments: things in the order of ``instances``, then stuff.

    Args:
        channels: ``FusionOutput.channels``, at the original image size.
        semantic: The semantic argmax, at the same size.
        instances: The segment of each kept instance.
        use_vote: Merge an instance into a stuff class that covers at least half of it in the semantic argmax.
        stuff_area: A stuff class with fewer pixels becomes void.
    """
    num_classes = len(semantic.categories)
    num_stuff = sum(not category.is_thing for category in semantic.categories)
    shifted = channels + 1  # makes UNASSIGNED_INDEX 0
    num_channels = num_stuff + len(instances)
    histogram = np.bincount(
        (shifted * num_classes + semantic.labels).ravel(), minlength=(num_channels + 1) * num_classes
    )
    votes: np.ndarray = histogram.reshape(-1, num_classes)[1:]
    areas = votes.sum(1)
    majority_class = votes.argmax(1)
    target_channel: np.ndarray = np.arange(num_channels)
    if use_vote:
        becomes_stuff = (target_channel >= num_stuff) & (majority_class < num_stuff) & (2 * votes.max(1) >= areas)
        target_channel = np.where(becomes_stuff, majority_class, target_channel)
    areas = np.bincount(target_channel, areas, minlength=num_channels)
    kept = [channel for channel in range(num_stuff, num_channels) if areas[channel]]
    kept += [channel for channel in range(num_stuff) if areas[channel] >= max(stuff_area, 1)]
    segment_ids = np.zeros(num_channels, np.int32)
    segment_ids[kept] = np.arange(1, len(kept) + 1)
    segments = [
        Segment(semantic.categories[channel]) if channel < num_stuff else instances[channel - num_stuff]
        for channel in kept
    ]
    return Panoptic(np.insert(segment_ids[target_channel], 0, 0)[shifted], segments, semantic)
