"""The single forward path: its tensor-only core, mmengine's modes, and the refiner."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from grounding_zoo import Inferencer, ZooError
from grounding_zoo.models import Detections, Head, Level, Refiner, Stage
from grounding_zoo.models.optimization import optimize_for_inference
from grounding_zoo.models.stages import OriginalImageBackbone
from grounding_zoo.registry import BACKBONES, HEADS, NECKS, REFINERS
from grounding_zoo.structures.predictions import Prediction
from tests.helpers import build_tiny_model, make_inputs, make_random_image, make_training_batch


def list_tensors(outputs):
    leaves = tree_leaves(outputs)
    fields = [field for leaf in leaves if not torch.is_tensor(leaf) for field in getattr(leaf, "__dict__", {}).values()]
    return [leaf for leaf in leaves + fields if torch.is_tensor(leaf)]


@pytest.mark.parametrize("is_training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("encoder", ["WordEncoder", "HFTextEncoder"])
@pytest.mark.parametrize("paper", ["lgfpn", "nice", "toist"])
def test_forward_runs_on_meta_device(paper, encoder, is_training, small_bert):
    """A meta tensor has no values, so any read on the host raises an error."""
    overrides = {"model.prompt_encoder": {"type": encoder, "model_name": str(small_bert)}}
    model = build_tiny_model(overrides if encoder == "HFTextEncoder" else {}, f"{paper}_tiny_shapes").train(is_training)
    inputs, _ = make_training_batch(model)
    expected = list_tensors(model(inputs, mode="tensor"))

    actual = list_tensors(model.to("meta")(inputs, mode="tensor"))

    assert actual and all(tensor.is_meta for tensor in actual)
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["lgfpn_r101_refcoco", "nice_r101_png", "toist_r101_cocotasks"])
def test_full_size_forward_runs_on_meta_device(config):
    model = build_tiny_model(config=config).eval().to("meta")
    tensors = list_tensors(model(make_training_batch(model)[0], mode="tensor"))
    assert tensors and all(tensor.is_meta for tensor in tensors)


def test_forward_dispatches_on_mode():
    model = build_tiny_model().eval()
    inputs, targets = make_training_batch(model)
    torch.testing.assert_close(model(inputs, targets, mode="loss"), model.loss(inputs, targets))
    predictions = model(inputs, mode="predict")
    assert [len(prediction.boxes) for prediction in predictions] == [3, 1]
    torch.testing.assert_close(predictions[0].boxes, model.predict(inputs)[0].boxes)
    with pytest.raises(ZooError, match="Did you mean 'predict'"):
        model(inputs, mode="predcit")
    with pytest.raises(ZooError, match="requires targets"):
        model(inputs)


def test_collated_inputs_are_not_tokenized_again(monkeypatch):
    model = build_tiny_model().eval()
    inputs, _ = make_training_batch(model)
    expected = model.predict(inputs)[0].boxes
    collated = model.build_collator(with_refiner=True, with_cache_keys=False)(inputs)
    monkeypatch.setattr(model.prompt_encoder, "tokenizer", None)
    torch.testing.assert_close(model.predict(collated)[0].boxes, expected)


def test_refiner_receives_original_image_and_revises_prediction(monkeypatch):
    received_images = []

    class ConstantScoreRefiner(Refiner):
        def forward(self, image, prediction):
            received_images.append(image.pixels)
            return replace(prediction, scores=torch.full_like(prediction.scores, 0.25))

    monkeypatch.setitem(REFINERS.module_dict, "ConstantScoreRefiner", ConstantScoreRefiner)
    model = build_tiny_model({"model.refiner": "ConstantScoreRefiner"}).eval()
    image = make_random_image(300, 170)

    (prediction,) = model.predict(make_inputs(model, (image, ["red", "blue"])))

    assert prediction.scores.tolist() == [0.25, 0.25]
    np.testing.assert_array_equal(received_images[0], np.asarray(image))


def test_head_without_loss_predicts_but_is_rejected_for_training(gzoo, shapes, monkeypatch):
    class FullImageHead(Head):
        def __init__(self, inputs):
            super().__init__()

        def predict(self, pyramid, prompt):
            return Detections(pyramid.box_scale * torch.tensor([0.0, 0, 1, 1]))

    monkeypatch.setitem(HEADS.module_dict, "FullImageHead", FullImageHead)
    model = build_tiny_model({"model.head.type": "FullImageHead"}).eval()
    (prediction,) = model.predict(make_inputs(model, (make_random_image(40, 80), ["red"])))
    assert prediction.boxes.tolist() == [[0, 0, 80, 40]]
    message = gzoo.expect_error(
        "train", "lgfpn_tiny_shapes", "--data-root", shapes, "-o", "model.head.type=FullImageHead"
    )
    assert "FullImageHead must implement loss(self, pyramid, prompt, targets)" in message


def test_refiner_added_to_checkpoint_loads_its_pretrained_weights(checkpoint, scene, monkeypatch):
    class PretrainedRefiner(Refiner):
        def __init__(self, targets):
            super().__init__(targets)
            self.score = torch.nn.Parameter(torch.zeros(()))

        def load_pretrained(self):
            self.score.data.fill_(0.75)
            return True

        def forward(self, image, prediction):
            return replace(prediction, scores=self.score.expand_as(prediction.scores))

    monkeypatch.setitem(REFINERS.module_dict, "PretrainedRefiner", PretrainedRefiner)
    inferencer = Inferencer(checkpoint, overrides={"model.refiner": "PretrainedRefiner"})
    assert inferencer(scene, "the red circle")[0].score == 0.75


def test_backbone_receives_original_images_after_optimization(monkeypatch):
    shapes = []

    class RawBackbone(OriginalImageBackbone):
        levels = (Level(3, 1),)

        def __init__(self, canvas_size):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3))
            self.output = torch.nn.utils.spectral_norm(torch.nn.Conv2d(3, 3, 1))

        def forward(self, images, originals):
            shapes.extend(original.pixels.shape for original in originals)
            return [self.output(self.body(images))]

    monkeypatch.setitem(BACKBONES.module_dict, "RawBackbone", RawBackbone)
    overrides = {"model.backbone.type": "RawBackbone", "model.neck.type": "Average", "model.image.size": 32}
    model = optimize_for_inference(build_tiny_model(overrides), "fp32")
    model.predict(make_inputs(model, (make_random_image(50, 70), ["red"])))
    assert shapes == [(50, 70, 3)]


def test_loss_needs_no_original_image_for_refiner(monkeypatch):
    class IdentityRefiner(Refiner):
        def forward(self, image, prediction):
            return prediction

    monkeypatch.setitem(REFINERS.module_dict, "IdentityRefiner", IdentityRefiner)
    model = build_tiny_model({"model.refiner": "IdentityRefiner"})
    inputs, targets = make_training_batch(model)
    torch.testing.assert_close(model.loss(inputs.without_images(), targets), model.loss(inputs, targets))


def test_phrase_lengths_follow_stage_that_replaces_phrase_tokens(monkeypatch):
    class FirstTokenNeck(Stage):
        def forward(self, pyramid, prompt):
            phrase_tokens = prompt.phrase_tokens & (prompt.phrase_tokens.cumsum(1) == 1)
            return pyramid, replace(prompt, phrase_tokens=phrase_tokens)

    monkeypatch.setitem(NECKS.module_dict, "FirstTokenNeck", FirstTokenNeck)
    model = build_tiny_model({"model.neck": ["FPN", "FirstTokenNeck"]}, "nice_tiny_shapes").eval()
    _, prompt = next(model.extract_features(model.to_batch(make_training_batch(model)[0])))
    assert prompt.get_phrase_lengths() == [[1], [1, 1], [1]]


def test_best_detection_keeps_label_and_box_mask():
    placement = build_tiny_model().canvas.place((64, 64))
    boxes = torch.tensor([[0.0, 0, 64, 64], [0, 0, 8, 8]])
    prediction = Prediction(placement, torch.tensor([0, 0]), boxes, labels=["a", "b"], box_masks=torch.ones(2, 4, 4))
    best = prediction.best(2)
    assert best.labels == ["a", ""]
    assert best.mask(0)[8:30, 8:30].all() and not best.mask(1).any()
