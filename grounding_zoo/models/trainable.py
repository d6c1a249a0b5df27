"""The base class of what mmengine's Runner trains."""

from abc import abstractmethod
from typing import Any, Literal

from mmengine.model import BaseModel
from torch import Tensor

from grounding_zoo.errors import ZooError, make_unknown_name_error
from grounding_zoo.structures.inputs import Inputs
from grounding_zoo.structures.predictions import Prediction
from grounding_zoo.structures.targets import Targets

type Mode = Literal["loss", "predict", "tensor"]


class TrainableModel(BaseModel):
    """Implements mmengine's ``mode`` protocol with one method for each mode."""

    def forward(self, inputs: Inputs, targets: Targets | None = None, mode: Mode = "loss") -> Any:
        """Return the result of ``loss``, ``predict`` or, for the mode "tensor", ``compute_raw_outputs``."""
        if mode == "predict":
            return self.predict(inputs)
        if mode == "tensor":
            return self.compute_raw_outputs(inputs)
        if mode != "loss":
            raise make_unknown_name_error("mode", mode, ("loss", "predict", "tensor"))
        if targets is None:
            raise ZooError("mode='loss' requires targets. For predictions, pass mode='predict'.")
        terms = self.loss(inputs, targets)
        if unsummed_names := [name for name, term in terms.items() if "loss" not in name and term.requires_grad]:
            raise ZooError(
                f"The term '{unsummed_names[0]}' requires gradients, but only terms with 'loss' in their name are "
                f"summed. Name it 'loss_{unsummed_names[0]}' to train on it, or detach it to only log it."
            )
        return terms

    @abstractmethod
    def loss(self, inputs: Inputs, targets: Targets) -> dict[str, Tensor]:
        """Return weighted scalar terms. Those with "loss" in their names are summed, and the others only logged."""

    @abstractmethod
    def predict(self, inputs: Inputs) -> list[Prediction]:
        """Return one prediction for each image."""

    @abstractmethod
    def compute_raw_outputs(self, inputs: Inputs) -> Any:
        """Return the head's outputs before losses and postprocessing."""

    def init_weights(self) -> None:
        """Do nothing: components initialize their weights when they are built."""
