"""Features that describe each proposal's position and size, in the image and among the objects of its class."""

import torch
from torch import Tensor

from grounding_zoo.models.regions import Regions
from grounding_zoo.structures.boxes import iou, xyxy_to_cxcywh

GEOMETRY_CHANNELS = 23
# A rank, as in "second from the left", counts the objects of one class that have at least this fraction of the area.
MIN_AREA_RATIO = 0.3
MAX_RANK = 4
EPS = 1e-6


def compute_geometry_features(regions: Regions, box_scale: Tensor) -> Tensor:
    """Describe each region with values of magnitude about 1.

    Args:
        regions: B rows of K proposals.
        box_scale: (B, 4) width, height, width, height of each image on the canvas.

    Returns:
        (B, K, GEOMETRY_CHANNELS) features. Those of padding are finite and meaningless.
    """
    boxes = regions.boxes / box_scale[:, None]
    centers, sizes = xyxy_to_cxcywh(boxes)
    is_valid = regions.scores > 0
    areas = sizes.prod(-1) * is_valid + EPS
    pixel_sizes = sizes * box_scale[:, None, :2] + EPS
    aspect_ratios = (pixel_sizes[..., :1] / pixel_sizes[..., 1:]).log().clamp(-2, 2)
    absolute = [4 * boxes - 2, 4 * centers - 2, 4 * sizes - 1, areas.log()[..., None] / 2 + 1.5, aspect_ratios]

    # Below, dimension 1 is the region and dimension 2 the one that it is compared with.
    is_same_class = (regions.labels[:, :, None] == regions.labels[:, None]) & is_valid[:, None]
    is_comparable = is_same_class & (areas[:, None] > MIN_AREA_RATIO * areas[:, :, None])
    keys = torch.cat([centers, -centers, boxes[..., 3:].neg(), -areas[..., None]], dim=-1)
    ranks = ((keys[:, None] < keys[:, :, None]) & is_comparable[..., None]).sum(2).clamp(max=MAX_RANK)
    class_areas = is_same_class * areas[:, None]
    class_centers = class_areas @ centers / (class_areas.sum(2, keepdim=True) + EPS)
    largest_areas = [class_areas.amax(2) + EPS, areas.amax(1, keepdim=True)]
    overlaps = iou(boxes[:, :, None], boxes[:, None]) * is_valid[:, None]
    relative = [
        ranks.log1p(),
        4 * (centers - class_centers),
        *((areas / largest).sqrt().clamp(max=1)[..., None] for largest in largest_areas),
        is_comparable.sum(2, keepdim=True).log1p(),
        overlaps.sum(2, keepdim=True) - 1,
        (areas / areas.sum(1, keepdim=True))[..., None],
    ]
    return torch.cat([*absolute, *relative], dim=-1)
