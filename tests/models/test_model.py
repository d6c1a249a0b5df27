"""The model class: construction, shared image features and batch invariance."""

import pytest
import torch
from torch import nn

from grounding_zoo import ZooError, build_model
from grounding_zoo.models import Detections, Head
from grounding_zoo.models import model as model_module
from grounding_zoo.registry import HEADS
from tests.helpers import build_tiny_model, make_inputs, make_random_image, run_train_step

LONG_TEXT = "the left of the two red circle of the blue square right of the man"


def predict_scored_boxes(model, *items):
    return [torch.cat([p.boxes.float(), p.scores[:, None]], 1) for p in model.predict(make_inputs(model, *items))]


@pytest.mark.parametrize("fusion", ["FiLM", "VGL", "FiLMVGL"])
@pytest.mark.parametrize("encoder", ["words", "bert"])
def test_text_padding_does_not_change_features(fusion, encoder, small_bert):
    bert = {"model.prompt_encoder": {"type": "HFTextEncoder", "model_name": str(small_bert)}}
    model = build_tiny_model({"model.fusion.type": fusion, **(bert if encoder == "bert" else {})}).eval()

    def compute_features(*texts):
        inputs = make_inputs(model, (make_random_image(100, 128), texts))
        pyramid, _ = model.fuse(model.encode_images(inputs), model.encode_prompts(inputs))
        return next(iter(pyramid.maps.values()))

    alone, (padded, other) = compute_features("red circle")[0], compute_features("red circle", LONG_TEXT)
    torch.testing.assert_close(padded, alone, atol=1e-5, rtol=0)
    assert (other - alone).abs().max() > 1e-3


def test_predict_is_batch_invariant(monkeypatch):
    model = build_tiny_model().eval()
    items = [
        (make_random_image(60, 200), ["red circle", "[a man] rides [a horse]"]),
        (make_random_image(90, 40, 1), [LONG_TEXT]),
    ]
    alone = [predict_scored_boxes(model, item)[0] for item in items]
    torch.testing.assert_close(predict_scored_boxes(model, *items), alone, atol=1e-3, rtol=0)
    torch.testing.assert_close(predict_scored_boxes(model, *items[::-1]), alone[::-1], atol=1e-3, rtol=0)
    monkeypatch.setattr(model_module, "PROMPT_CHUNK_PIXELS", 1)
    torch.testing.assert_close(predict_scored_boxes(model, *items), alone, atol=1e-3, rtol=0)


def record_row_counts(module):
    rows = []
    module.register_forward_hook(lambda _, inputs, output: rows.append(len(inputs[0])))
    return rows


def test_image_features_are_computed_once_per_image():
    model = build_tiny_model()
    shared = [model.backbone, model.fusion.visual["p3"], model.fusion.blocks["p3"].vgl.attention.query]
    image_rows, prompt_rows = list(map(record_row_counts, shared)), record_row_counts(model.head.conv)
    run_train_step(model)  # two images, four phrases; it trains, then predicts
    assert image_rows == [[2, 2]] * 3
    assert prompt_rows == [4, 4]


def test_neck_before_fusion_runs_once_per_image():
    model = build_tiny_model({"model.fusion": None, "model.neck": ["FPN", "LGFPN"]})
    rows = record_row_counts(model.neck[0].body.layer_blocks[0])
    run_train_step(model)
    assert rows == [2, 2]


def test_image_features_are_reused_only_for_equal_images():
    model = build_tiny_model().eval()
    rows = record_row_counts(model.backbone)
    for seed, text in [(0, "red"), (0, "blue"), (1, "blue")]:
        inputs = make_inputs(model, (make_random_image(64, 64, seed), [text]))
        torch.testing.assert_close(
            model.predict(inputs, reuse_image_features=True)[0].boxes, model.predict(inputs)[0].boxes
        )
    assert len(rows) == 3 + 2


def test_all_parameters_receive_gradients():
    model = build_tiny_model()
    run_train_step(model)  # a residual branch starts with a zero scale
    # A bias on every key shifts all of a query's scores alike.
    expected = {name for name, _ in model.named_parameters() if not name.endswith("key.bias")}
    assert expected - run_train_step(model) == set()


def test_padding_normalizes_to_zero():
    model = build_tiny_model()
    inputs = make_inputs(model, (make_random_image(32, 64), ["red"]))
    images = model.normalize(inputs.pixels, model.to_batch(inputs).images.padding)
    assert images[:, :, 64:].eq(0).all()
    assert images[:, :, :64].ne(0).float().mean() > 0.99


def test_head_receives_requested_backbone_levels():
    class TappingHead(Head):
        backbone_levels, taps = ("p5",), ("c2",)

        def __init__(self, inputs):
            super().__init__()
            self.inputs = inputs

        def predict(self, pyramid, prompt):
            assert list(pyramid.maps) == ["p5"]
            assert pyramid.extras["c2"].shape == (2, self.inputs.taps["c2"].channels, 32, 32)
            return Detections(torch.ones(len(prompt), 4))

    HEADS.register_module(module=TappingHead)
    try:
        model = build_tiny_model({"model.head.type": "TappingHead"}).eval()
    finally:
        del HEADS.module_dict["TappingHead"]
    assert model.predict(make_inputs(model, (make_random_image(64, 64), ["red", "blue"])))[0].boxes.shape == (2, 4)


def test_frozen_modules_keep_weights_and_statistics():
    model = build_tiny_model({"model.backbone.freeze_norm": True, "model.backbone.frozen": ["body.conv1"]})
    frozen_modules = [
        model.backbone.body.conv1,
        *(m for m in model.backbone.modules() if isinstance(m, nn.BatchNorm2d)),
    ]
    before = [{key: value.clone() for key, value in module.state_dict().items()} for module in frozen_modules]
    assert any(name.startswith("backbone.body.layer") for name in run_train_step(model))
    torch.testing.assert_close([dict(module.state_dict()) for module in frozen_modules], before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.prompt_encoder": None}, "FiLMVGL.*model.prompt_encoder is None"),
        ({"model.prompt_encoder": None, "model.fusion": None}, "LGFPN.*model.prompt_encoder is None"),
        ({"model.fusion": None, "model.neck.type": "FPN"}, "CenterPointHead does not read the text.*FPN"),
        ({"model.fusion": None, "model.neck.language_gate": False}, "CenterPointHead does not read the text"),
        ({"model.neck.type": "LGFNP"}, "Did you mean 'LGFPN'"),
        ({"model.neck.type": "FiLM"}, "Unknown neck type 'FiLM'"),
        ({"model.neck.dept": 2}, "Did you mean 'depth'"),
        ({"model.neck.depth": 0}, "depth=0.*greater than 0"),
        ({"model.neck.gate_act": "relu"}, "'relu_tanh' or 'sigmoid'"),
        ({"model.neck": {"type": "SingleScale", "level": "p6"}}, "p3, p4, p5"),
        ({"model.fusion.heads": 5}, "5 attention heads do not divide"),
        ({"model.backbone.model_name": "resnet18x"}, "Did you mean 'resnet18"),
        ({"model.backbone.model_name": "resnet18.nope"}, "resnet18.a1_in1k"),
        ({"model.backbone.depth": 18}, "timm cannot build.*depth"),
        ({"model.backbone.frozen": ["body.layer9"]}, "Did you mean 'body.layer"),
        ({"model.prompt_encoder": {"type": "HFTextEncoder", "model_name": "/no/such"}}, "model_name=DIR"),
    ],
)
def test_build_model_rejects_invalid_config(overrides, message):
    with pytest.raises(ZooError, match=f"(?s){message}"):
        build_model("lgfpn_tiny_shapes", overrides, pretrained=False)


@pytest.mark.parametrize("method", ["prepare", "forward"])
def test_stage_with_wrong_return_type_is_rejected(monkeypatch, method):
    model = build_tiny_model().eval()
    monkeypatch.setattr(model.neck[0], method, lambda pyramid, *prompt: pyramid if prompt else [])
    with pytest.raises(ZooError, match=f"LGFPN.{method} must return"):
        predict_scored_boxes(model, (make_random_image(20, 20), ["red"]))
