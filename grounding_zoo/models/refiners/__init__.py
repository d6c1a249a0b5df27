"""Refiners, which revise a prediction with the original image."""

from grounding_zoo.models.refiners.sam import SAMRefiner

__all__ = ["SAMRefiner"]
