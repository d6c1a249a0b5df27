"""Tasks: what kind of prompt a model takes, which data it accepts, and how that data is sampled."""

from grounding_zoo.tasks.base import EvaluationSet, PromptInput, TaskSpec, TrainingSet, build_task, get_task_class
from grounding_zoo.tasks.few_shot import FewShotTask
from grounding_zoo.tasks.panoptic import PanopticTask
from grounding_zoo.tasks.text_grounding import TextGroundingTask

__all__ = [
    "EvaluationSet",
    "FewShotTask",
    "PanopticTask",
    "PromptInput",
    "TaskSpec",
    "TextGroundingTask",
    "TrainingSet",
    "build_task",
    "get_task_class",
]
