"""Selection and naming of a backbone's feature maps."""

from collections.abc import Sequence

from torch import Tensor

from grounding_zoo.models.features import Level, Pyramid
from grounding_zoo.models.regions import Regions
from grounding_zoo.structures.batch import ImageBatch


class FeatureSelector:
    """Names a backbone's feature maps from the last one backward, as in a ResNet, and keeps the requested ones.

    Names do not depend on strides, so a dilated ResNet or a plain ViT also has p3, p4 and p5. Requested maps that the
    backbone lacks are omitted.

    Args:
        backbone_levels: The backbone's outputs, from fine to coarse.
        levels: The names, p2 to p5, of the maps that enter ``Pyramid.maps``.
        taps: The names, c2 to c5, of the maps that enter ``Pyramid.extras``.
    """

    def __init__(self, backbone_levels: Sequence[Level], levels: Sequence[str], taps: Sequence[str]) -> None:
        self._has_regions = not backbone_levels
        stage_numbers = range(6 - len(backbone_levels), 6)
        self._level_indices = {f"p{n}": index for index, n in enumerate(stage_numbers) if f"p{n}" in levels}
        self._tap_indices = {f"c{n}": index for index, n in enumerate(stage_numbers) if f"c{n}" in taps}
        self.levels = {name: backbone_levels[index] for name, index in self._level_indices.items()}
        self.taps = {name: backbone_levels[index] for name, index in self._tap_indices.items()}

    def build_pyramid(self, features: Sequence[Tensor], images: ImageBatch) -> Pyramid:
        """Wrap the backbone's outputs for ``images``: (B, C, h, w) feature maps, or the fields of ``Regions``."""
        return Pyramid(
            maps={name: features[index] for name, index in self._level_indices.items()},
            strides={name: level.stride for name, level in self.levels.items()},
            canvas=images.canvas,
            sizes=images.sizes,
            extras={name: features[index] for name, index in self._tap_indices.items()},
            outside=images.padding if images.is_warped else None,
            originals=images.originals,
            regions=Regions(*features) if self._has_regions else None,
        )
