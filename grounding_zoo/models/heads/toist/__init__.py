"""TOIST (Li et al., NeurIPS 2022): the objects best suited to a task, each with a box, a mask and a score."""

from grounding_zoo.models.heads.toist.head import TOISTHead

__all__ = ["TOISTHead"]
