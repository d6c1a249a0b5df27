"""A model's task, and a fourth task as one new class."""

import pytest

from grounding_zoo import Inferencer
from grounding_zoo.configuration.loader import load_config
from grounding_zoo.models.heads import CenterPointHead
from grounding_zoo.registry import HEADS, TASKS
from grounding_zoo.tasks import FewShotTask, PanopticTask, TextGroundingTask, get_task_class
from tests.helpers import make_random_image


@pytest.mark.parametrize(
    ("paper", "expected"),
    [("lgfpn", TextGroundingTask), ("toist", TextGroundingTask), ("cyctr", FewShotTask), ("upsnet", PanopticTask)],
)
def test_get_task_class(paper, expected):
    assert get_task_class(load_config(f"{paper}_tiny_shapes").model) is expected


def test_registered_task_controls_prompt_parsing_and_sampling(gzoo, shapes, monkeypatch):
    class ClassNameHead(CenterPointHead):
        pass

    class ClassNameTask(TextGroundingTask):
        """Takes comma-separated class names, and trains on two images."""

        @classmethod
        def matches(cls, head_class, encoder_class):
            return issubclass(head_class, ClassNameHead)

        def parse_prompts(self, texts, supports):
            return super().parse_prompts([name for text in texts for name in text.split(",")], supports)

        def build_training_set(self, samples, transforms, config):
            return super().build_training_set(samples[:2], transforms, config)

    monkeypatch.setitem(HEADS.module_dict, "ClassNameHead", ClassNameHead)
    monkeypatch.setitem(TASKS.module_dict, "ClassNameTask", ClassNameTask)
    overrides = ["model.head.type=ClassNameHead", "train.epochs=1", "train.batch_size=1", "train.texts_per_image=100"]
    gzoo("train", "lgfpn_tiny_shapes", "--data-root", shapes, "--work-dir", "run", "-o", *overrides)

    assert "step 2" in gzoo("train", "run/config.json", "--work-dir", "run", "--resume").err
    result = Inferencer("run")(make_random_image(64, 64), "circle,square")
    assert [detection.text for detection in result] == ["circle", "square"]
