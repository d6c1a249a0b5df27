"""CyCTR (Zhang et al., NeurIPS 2021): few-shot segmentation with a cycle-consistent transformer."""

from grounding_zoo.models.heads.cyctr.head import CyCTRHead

__all__ = ["CyCTRHead"]
