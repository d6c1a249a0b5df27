"""An example of a neck outside the package. From the repository's root:

gzoo ablate projects/example_plugin/study.py --plugin projects/example_plugin/gated_sum.py
"""

from torch import nn

from grounding_zoo.models import Prompt, Pyramid, Stage, Wiring
from grounding_zoo.models.layers.levels import ToWidth
from grounding_zoo.registry import NECKS


@NECKS.register_module()
class GatedSum(Stage):
    """Weights the levels by the sentence embedding, which the head then averages."""

    def __init__(self, inputs: Wiring, temperature: float = 1.0) -> None:
        super().__init__(inputs)
        self.to_width = ToWidth(inputs)
        self.weigh = nn.Linear(inputs.require_prompt(self), len(inputs.levels))
        self.temperature = temperature
        self.outputs = inputs.at_width()

    def prepare(self, pyramid: Pyramid) -> Pyramid:
        """Project the levels, once for each image."""
        return self.to_width(pyramid)

    def forward(self, pyramid: Pyramid, prompt: Prompt) -> tuple[Pyramid, Prompt]:
        """Scale the levels, once for each prompt."""
        weights = (self.weigh(prompt.mean()) / self.temperature).softmax(1) * len(pyramid.maps)
        maps = (features * weights[:, index, None, None, None] for index, features in enumerate(pyramid.maps.values()))
        return pyramid.with_maps(maps), prompt
