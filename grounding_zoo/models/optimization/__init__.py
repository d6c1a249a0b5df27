"""Optimization passes, which make a model faster and change its outputs only by rounding."""

from grounding_zoo.models.optimization.optimize import optimize_for_inference, optimize_for_training

__all__ = ["optimize_for_inference", "optimize_for_training"]
