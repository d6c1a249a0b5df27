"""Parameter-free panoptic fusion of semantic logits and instances into one channel index for each pixel.

No rule allocates a full-size map for each instance or class: each keeps a running maximum, box by box.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grounding_zoo.models.heads.upsnet.instance_logits import InstanceLogits, Window
from grounding_zoo.utils.device import scale_chunk_size

FusionRule = Literal["upsnet", "heuristic", "sigmoid"]
OutsideLogit = Literal["zero", "neg_inf"]
UNASSIGNED_INDEX = -1
UPSAMPLE_CHUNK_ELEMENTS = 2**21


class FusionOutput(NamedTuple):
    channels: Tensor
    """(H, W): a stuff class, S + an index into ``kept``, or ``UNASSIGNED_INDEX``. S is the stuff class count."""
    kept: list[int]


class UpsampledLogits:
    """A lazy view of (C, h, w) semantic logits, upsampled bilinearly by ``stride``."""

    def __init__(self, logits: Tensor, num_stuff: int, stride: int) -> None:
        self.logits = logits
        self.num_stuff = num_stuff
        self.stride = stride
        self.size = logits.shape[1] * stride, logits.shape[2] * stride

    def upsample_window(self, channels: slice, window: Window) -> Tensor:
        """Upsample one window. A margin of one location makes it equal to a crop of the fully upsampled logits."""
        stride = self.stride
        rows, columns = (slice(max(span.start // stride - 1, 0), span.stop // stride + 2) for span in window)
        upsampled = F.interpolate(self.logits[None, channels, rows, columns], scale_factor=stride, mode="bilinear")[0]
        top, left = rows.start * stride, columns.start * stride
        return upsampled[
            :, window[0].start - top : window[0].stop - top, window[1].start - left : window[1].stop - left
        ]

    def crop_instance_logits(self, instance: InstanceLogits) -> Tensor:
        """Return A_n, the semantic logits of the instance's class in its window."""
        channel = self.num_stuff + instance.label
        return self.upsample_window(slice(channel, channel + 1), instance.window)[0]

    @cached_property
    def class_maxima(self) -> tuple[Tensor, ...]:
        """Four (H, W) maps: the maximum stuff logit, its class, the maximum thing logit and its class."""
        height, width = self.size
        bands = []
        band_height = max(
            4 * self.stride, scale_chunk_size(UPSAMPLE_CHUNK_ELEMENTS, self.logits.device) // (width * len(self.logits))
        )
        for top in range(0, height, band_height):
            window = slice(top, min(top + band_height, height)), slice(0, width)
            band = self.upsample_window(slice(None), window).permute(1, 2, 0)
            stuff = band[..., : self.num_stuff] if self.num_stuff else torch.full_like(band[..., :1], -torch.inf)
            stuff_max, stuff_class = stuff.max(2)
            thing_max, thing_class = band[..., self.num_stuff :].max(2)
            bands.append((stuff_max, stuff_class.int(), thing_max, thing_class.int() + self.num_stuff))
        return tuple(map(torch.cat, zip(*bands, strict=True)))

    @cached_property
    def classes(self) -> Tensor:
        """The (H, W) argmax over all classes."""
        stuff, stuff_class, thing, thing_class = self.class_maxima
        return torch.where(thing > stuff, thing_class, stuff_class)

    @property
    def stuff_classes(self) -> Tensor:
        return self.classes.masked_fill(self.classes >= self.num_stuff, UNASSIGNED_INDEX)


def suppress_overlapping_masks(
    instances: Sequence[InstanceLogits], size: tuple[int, int], max_overlap: float, by_class: bool
) -> list[int]:
    """Greedily remove empty masks, and masks that earlier kept masks cover by more than ``max_overlap``.

    Args:
        instances: Sorted by descending score.
        size: The (H, W) of the canvas.
        max_overlap: A fraction of the mask's area.
        by_class: Count only the overlap with masks of the same class.

    Returns:
        The indices of the kept instances.
    """
    kept = []
    covered: dict[int, Tensor] = {}
    for index, (label, window, logits) in enumerate(instances):
        group = label if by_class else 0
        if group not in covered:
            covered[group] = torch.zeros(size, dtype=torch.bool, device=logits.device)
        mask = logits > 0
        occupied = covered[group][window]
        if (area := int(mask.count_nonzero())) and int((mask & occupied).count_nonzero()) / area <= max_overlap:
            occupied |= mask
            kept.append(index)
    return kept


def fuse_panoptic(
    rule: FusionRule,
    semantic: UpsampledLogits,
    instances: Sequence[InstanceLogits],
    with_unknown: bool,
    outside: OutsideLogit,
) -> FusionOutput:
    """Remove overlapping instances, and assign each pixel to a stuff class or a kept instance.

    Args:
        rule: The fusion rule.
        semantic: The semantic logits, stuff classes first.
        instances: Sorted by descending score.
        with_unknown: Leave the pixels of UPSNet's unknown class unassigned.
        outside: An instance's logit outside its window.
    """
    is_upsnet = rule == "upsnet"
    kept = suppress_overlapping_masks(instances, semantic.size, 0.3 if is_upsnet else 0.5, by_class=is_upsnet)
    kept_instances = [instances[index] for index in kept]
    if is_upsnet:
        channels = _fuse_by_logits(semantic, kept_instances, with_unknown, outside)
    elif rule == "heuristic":
        channels = _fuse_by_pasting(semantic, kept_instances)
    else:
        channels = _fuse_by_sigmoid_weighting(semantic, kept_instances, outside)
    return FusionOutput(channels, kept)


def _fuse_by_logits(
    semantic: UpsampledLogits, instances: Sequence[InstanceLogits], with_unknown: bool, outside: OutsideLogit
) -> Tensor:
    """Apply UPSNet's rule: the argmax of the panoptic logits Z."""
    semantic_terms = [semantic.crop_instance_logits(instance) for instance in instances]
    windows = [instance.window for instance in instances]
    logits = [term + instance.mask for term, instance in zip(semantic_terms, instances, strict=True)]
    max_logits, channels = _compute_panoptic_argmax(semantic, logits, windows, outside)
    if with_unknown:
        instance_max = _compute_instance_max(semantic, semantic_terms, windows, "zero")[0] if instances else 0
        channels.masked_fill_(semantic.class_maxima[2] - instance_max > max_logits, UNASSIGNED_INDEX)
    return channels


def _fuse_by_sigmoid_weighting(
    semantic: UpsampledLogits, instances: Sequence[InstanceLogits], outside: OutsideLogit
) -> Tensor:
    """Apply EfficientPS's rule: (sigmoid(A) + sigmoid(B)) (A + B), where B is four times the mask logit.

    Pixels that no instance takes get their stuff class from the semantic argmax.
    """
    pairs = ((semantic.crop_instance_logits(instance), 4 * instance.mask) for instance in instances)
    logits = [(a.sigmoid() + b.sigmoid()) * (a + b) for a, b in pairs]
    _, channels = _compute_panoptic_argmax(semantic, logits, [instance.window for instance in instances], outside)
    return torch.where(channels >= semantic.num_stuff, channels, semantic.stuff_classes)


def _fuse_by_pasting(semantic: UpsampledLogits, instances: Sequence[InstanceLogits]) -> Tensor:
    """Apply Panoptic FPN's rule: paste the masks over the stuff, with the highest score on top."""
    channels = semantic.stuff_classes
    for index, instance in reversed(list(enumerate(instances))):
        channels[instance.window].masked_fill_(instance.mask > 0, semantic.num_stuff + index)
    return channels


def _compute_panoptic_argmax(
    semantic: UpsampledLogits, logits: Sequence[Tensor], windows: Sequence[Window], outside: OutsideLogit
) -> tuple[Tensor, Tensor]:
    """Return the maximum and argmax over stuff classes and instances. Ties go to the lowest channel."""
    stuff, stuff_class, _, _ = semantic.class_maxima
    max_logits, index = _compute_instance_max(semantic, logits, windows, outside)
    fallback = stuff_class if semantic.num_stuff else UNASSIGNED_INDEX
    return max_logits.maximum(stuff), torch.where(max_logits > stuff, index + semantic.num_stuff, fallback)


def _compute_instance_max(
    semantic: UpsampledLogits, logits: Sequence[Tensor], windows: Sequence[Window], outside: OutsideLogit
) -> tuple[Tensor, Tensor]:
    """Return the maximum and argmax over instances. With ``outside="zero"``, a logit is 0 outside its window."""
    max_logits = semantic.logits.new_full(semantic.size, -torch.inf)
    argmax, first_outside = (torch.zeros_like(max_logits, dtype=torch.int32) for _ in range(2))
    for index, (values, window) in enumerate(zip(logits, windows, strict=True)):
        argmax[window].masked_fill_(values > max_logits[window], index)
        max_logits[window] = max_logits[window].maximum(values)
        first_outside[window] += first_outside[window] == index
    if outside == "neg_inf":
        return max_logits, argmax
    is_zero_max = (first_outside < len(logits)) & ((max_logits < 0) | ((max_logits == 0) & (first_outside < argmax)))
    return max_logits.masked_fill_(is_zero_max, 0), torch.where(is_zero_max, first_outside, argmax)
