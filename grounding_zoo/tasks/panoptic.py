"""The task of panoptic segmentation."""

from collections.abc import Iterable, Sequence

from grounding_zoo.configuration.schema import Config
from grounding_zoo.data.source import DataSource
from grounding_zoo.errors import ZooError, format_truncated_list
from grounding_zoo.models.stages import Head, PromptEncoder
from grounding_zoo.registry import TASKS
from grounding_zoo.structures.panoptic import Category
from grounding_zoo.structures.sample import Sample
from grounding_zoo.tasks.base import EvaluationSet, PromptInput, SupportPairs, TaskSpec


@TASKS.register_module()
class PanopticTask(TaskSpec):
    """Segment the whole image into the training data's classes, with no prompt."""

    is_panoptic = True

    @classmethod
    def matches(cls, head_class: type[Head], encoder_class: type[PromptEncoder]) -> bool:
        return not head_class.takes_prompt

    @classmethod
    def complete_config(cls, config: Config) -> Config:
        """Set ``model.classes`` to the classes of the training split."""
        classes = [tuple(category) for category in DataSource(config.dataset).categories(config.dataset.train)]
        return config.with_model(classes=classes or None)

    def parse_prompts(self, texts: Sequence[str], supports: SupportPairs) -> PromptInput:
        if texts or supports:
            raise ZooError("This model segments the whole image, and takes neither a text nor supports.")
        return PromptInput()

    def check_split(self, source: DataSource, split: str) -> None:
        """Require equal classes, since a class that only one side has would count as an error wherever it occurs."""
        model_classes = _format_categories(self.model.head.targets.categories)
        data_classes = _format_categories(source.categories(split))
        if model_classes != data_classes:
            raise ZooError(
                f"The model's classes are not those of {source.name} {split}. Only the model has: "
                f"{format_truncated_list(sorted(model_classes - data_classes)) or 'none'}. "
                f"Only the data has: {format_truncated_list(sorted(data_classes - model_classes)) or 'none'}."
            )

    def build_evaluation_set(
        self, samples: Sequence[Sample], config: Config, split: str, shuffled: bool
    ) -> EvaluationSet:
        if shuffled:
            raise ZooError("This model takes no prompt, so there is nothing to shuffle.")
        return EvaluationSet(samples)


def _format_categories(categories: Iterable[Category]) -> set[str]:
    return {f"{category.name} ({'thing' if category.is_thing else 'stuff'})" for category in categories}
