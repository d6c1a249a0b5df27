"""The contract of a training method that needs more than one model."""

from collections.abc import Sequence
from typing import Any

from grounding_zoo.models.model import GroundingModel
from grounding_zoo.models.trainable import TrainableModel
from grounding_zoo.structures.inputs import Inputs
from grounding_zoo.structures.predictions import Prediction
from grounding_zoo.structures.text import Text


class TrainingWrapper(TrainableModel):
    """Trains a model together with auxiliary models, such as a teacher. A subclass implements ``loss``.

    Its constructor receives the model, a function ``build_copy(weights, without_necks)``, and its config arguments.
    ``build_copy`` returns a model of the same config, without the named neck types, loaded from the file ``weights``.
    Every ``GroundingModel`` among its children is trained, and has its gradients clipped separately.

    Args:
        model: The model that is evaluated and stored in checkpoints.
    """

    def __init__(self, model: GroundingModel) -> None:
        super().__init__()
        self.model = model

    @classmethod
    def check(cls, model: GroundingModel, texts: Sequence[Text]) -> None:
        """Raise ``ZooError`` for a model or texts that it cannot train on. It is called before any stage trains."""

    def predict(self, inputs: Inputs) -> list[Prediction]:
        return self.model.predict(inputs)

    def compute_raw_outputs(self, inputs: Inputs) -> Any:
        return self.model.compute_raw_outputs(inputs)
