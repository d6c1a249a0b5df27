"""Object proposals, which a two-stage model has in place of feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grounding_zoo.structures.boxes import compute_box_area


@dataclass(frozen=True)
class EmbeddingSpace:
    """Identifies the dual encoder whose joint space holds an embedding."""

    model_name: str
    model_type: str
    vocabulary_size: int


@dataclass(frozen=True)
class RegionSpec:
    """Describes a backbone's ``Regions``.

    Attributes:
        class_names: The names that ``Regions.labels`` index.
        embedding_space: That of ``Regions.embeddings``, or None if there are none.
    """

    class_names: Sequence[str]
    embedding_space: EmbeddingSpace | None = None


class Regions(NamedTuple):
    """The proposals of B rows, padded to K.

    Attributes:
        boxes: (B, K, 4) x1, y1, x2, y2 in canvas pixels.
        scores: (B, K) detection confidences, which are 0 at padding.
        labels: (B, K) indices into ``RegionSpec.class_names``, or -1 for another class.
        embeddings: (B, K, C) unit vectors, or zeros for a region that was not embedded. C is 0 without an encoder.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    embeddings: Tensor

    def select(self, rows: Tensor) -> Regions:
        """Return the rows at the indices ``rows``, which may repeat."""
        return Regions(*(tensor[rows] for tensor in self))


def keep_salient_regions(boxes: Tensor, scores: Tensor, labels: Tensor, count: int) -> Regions:
    """Keep the proposals with the largest product of area and score, after the best one of each class.

    A small object is thus kept even if another class has ``count`` larger ones.

    Args:
        boxes: (B, N, 4) x1, y1, x2, y2.
        scores: (B, N), with 0 for proposals to discard.
        labels: (B, N) class indices.
        count: The number K of regions to return. Fewer than K proposals are padded.
    """
    padding = max(0, count - scores.shape[1])
    boxes = F.pad(boxes, (0, 0, 0, padding))
    scores, labels = F.pad(scores, (0, padding)), F.pad(labels, (0, padding))
    salience = compute_box_area(boxes) * scores
    has_larger_in_class = ((labels[:, :, None] == labels[:, None]) & (salience[:, :, None] < salience[:, None])).any(2)
    priority = torch.where(has_larger_in_class | (salience == 0), salience, salience + salience.amax(1, keepdim=True))
    order = priority.argsort(dim=1, descending=True, stable=True)[:, :count]
    return Regions(
        boxes.take_along_dim(order[..., None], dim=1),
        (scores * (salience > 0)).gather(1, order),
        labels.gather(1, order),
        boxes.new_zeros(*order.shape, 0),
    )
