"""TOIST's noun-pronoun distillation: a training wrapper around a student and a teacher model."""

from grounding_zoo.models.distillation.wrapper import NounPronounDistillation

__all__ = ["NounPronounDistillation"]
