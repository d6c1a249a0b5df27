"""The second stage of a two-stage grounder."""

from grounding_zoo.models.heads.ranker.head import RankerHead

__all__ = ["RankerHead"]
