"""Necks, which exchange information between pyramid levels."""

from grounding_zoo.models.necks.baselines import Average, SingleScale
from grounding_zoo.models.necks.fpn import FPN, BottomUpFPN
from grounding_zoo.models.necks.lgfpn import LGFPN
from grounding_zoo.models.necks.mmdet_neck import MMDetNeck
from grounding_zoo.models.necks.prototype_swap import PrototypeSwap

__all__ = ["FPN", "LGFPN", "Average", "BottomUpFPN", "MMDetNeck", "PrototypeSwap", "SingleScale"]
