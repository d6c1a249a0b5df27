"""LG-FPN's equations against worked examples and independent NumPy implementations."""

import math

import numpy as np
import pytest
import torch

from grounding_zoo.models import Level, Targets, Wiring
from grounding_zoo.models.fusions import VGL, FiLM, FiLMVGL
from grounding_zoo.models.heads import AnchorHead, CenterPointHead
from grounding_zoo.models.layers.position_embedding import compute_sine_position_embedding
from grounding_zoo.models.necks import LGFPN, Average
from grounding_zoo.models.necks.lgfpn import LanguageGate, UnionGate, relu_tanh
from tests.helpers import make_prompt, make_pyramid

CHANNELS = 8
WIRING = Wiring(
    {"p3": Level(CHANNELS, 8), "p4": Level(CHANNELS, 16), "p5": Level(CHANNELS, 32)},
    CHANNELS,
    (64, 96),
    prompt_channels=CHANNELS,
)


def to_numpy(tensor):
    return tensor.detach().double().numpy()


def linear(layer, x):
    weight = to_numpy(layer.weight).reshape(len(layer.weight), -1)
    return x @ weight.T + (0 if layer.bias is None else to_numpy(layer.bias))


def conv3x3(layer, x):
    """Convolve an (h, w, channels) array."""
    weight, padded = to_numpy(layer.weight), np.pad(x, ((1, 1), (1, 1), (0, 0)))
    out = np.zeros(x.shape)
    for row, column in np.ndindex(x.shape[:2]):
        out[row, column] = np.einsum("ijc,ocij->o", padded[row : row + 3, column : column + 3], weight)
    return out + to_numpy(layer.bias)


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def layer_norm(layer, x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * to_numpy(layer.weight) + to_numpy(layer.bias)


def upsample(x):
    """Upsample bilinearly by 2, with weights of 3/4 on the nearest value and 1/4 on the second nearest."""
    for axis in (0, 1):
        n = x.shape[axis]
        nearest = np.arange(2 * n) // 2
        second_nearest = np.clip(nearest + np.where(np.arange(2 * n) % 2, 1, -1), 0, n - 1)
        x = 0.75 * x.take(nearest, axis) + 0.25 * x.take(second_nearest, axis)
    return x


def downsample(x):
    return np.maximum.reduce([x[0::2, 0::2], x[0::2, 1::2], x[1::2, 0::2], x[1::2, 1::2]])


def film(block, visual, tokens):
    gamma, beta = np.tanh(linear(block.gamma, tokens.mean(0))), np.tanh(linear(block.beta, tokens.mean(0)))
    return np.maximum(conv3x3(block.conv, np.maximum(gamma * visual + beta, 0)), 0)


def vgl(block, visual, tokens, num_heads=2):
    keys, values, out = (
        linear(block.attention.key, tokens),
        linear(block.attention.value, tokens),
        np.zeros(visual.shape),
    )
    for location in np.ndindex(visual.shape[:2]):
        query, heads = linear(block.attention.query, visual[location]), np.split(np.arange(CHANNELS), num_heads)
        attended = np.concatenate(
            [softmax(keys[:, head] @ query[head] / math.sqrt(CHANNELS / num_heads)) @ values[:, head] for head in heads]
        )
        x = layer_norm(block.norm, visual[location] + attended)
        out[location] = layer_norm(block.ffn.norm, x + linear(block.ffn.contract, linear(block.ffn.expand, x).clip(0)))
    return out


def film_vgl(block, visual, tokens):
    return linear(
        block.conv, np.concatenate([film(block.film, visual, tokens), vgl(block.vgl, visual, tokens)], axis=-1)
    )


def run_stage(stage):
    """Run a stage with random weights on three text tokens and two padding tokens."""
    torch.manual_seed(0)
    for parameter in stage.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    maps = [torch.randn(1, CHANNELS, 64 // level.stride, 96 // level.stride) for level in WIRING.levels.values()]
    tokens = torch.randn(1, 5, CHANNELS)
    pyramid = stage.eval().prepare(make_pyramid(WIRING, maps))
    if stage.uses_prompt:
        pyramid, _ = stage(pyramid, make_prompt(tokens, [3]))
    inputs = [to_numpy(features[0].permute(1, 2, 0)) for features in maps]
    outputs = [to_numpy(features[0].permute(1, 2, 0)) for features in pyramid.maps.values()]
    return inputs, to_numpy(tokens[0, :3]), outputs


@pytest.mark.parametrize(
    ("fusion", "arguments", "equation"), [(FiLM, {}, film), (VGL, {"heads": 2}, vgl), (FiLMVGL, {"heads": 2}, film_vgl)]
)
def test_fusion_matches_reference(fusion, arguments, equation):
    stage = fusion(WIRING, pos_embed="none", **arguments)
    maps, tokens, outputs = run_stage(stage)
    for name, features, output in zip(WIRING.levels, maps, outputs, strict=True):
        expected = equation(stage.blocks[name], linear(stage.visual[name], features), linear(stage.text, tokens))
        np.testing.assert_allclose(output, expected, atol=2e-5)


def test_average_neck_matches_reference():
    (fine, middle, coarse), _, (output,) = run_stage(Average(WIRING))
    np.testing.assert_allclose(output, (upsample(coarse) + middle + downsample(fine)) / 3, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"language_gate": False},
        {"union_gate": False},
        {"gate_act": "sigmoid"},
        {"sentence": "mean"},
        {"residual": True},
    ],
    ids=str,
)
def test_lgfpn_matches_paper_equations(options):
    neck = LGFPN(WIRING, depth=2, norm=False, gate_scale=1, gate_bias=None, **options)
    features, tokens, outputs = run_stage(neck)
    act = (lambda x: 1 / (1 + np.exp(-x))) if "gate_act" in options else (lambda x: np.maximum(0, np.tanh(x)))
    for depth in neck.depths:
        y = [conv3x3(conv, level) for conv, level in zip(depth.convs, features, strict=True)]
        if "language_gate" not in options:
            sentence = (
                tokens.mean(0)
                if "sentence" in options
                else softmax(tokens @ to_numpy(depth.language_gate.w.weight)[0]) @ tokens
            )
            y = [act(level @ sentence)[..., None] * conv for level, conv in zip(features, y, strict=True)]
        aggregated = [y[0] + upsample(y[1]), downsample(y[0]) + y[1] + upsample(y[2]), downsample(y[1]) + y[2]]
        if "union_gate" not in options:
            aggregated = [
                act(linear(gate.conv, node)) * node for gate, node in zip(depth.union_gates, aggregated, strict=True)
            ]
        features = [a + b for a, b in zip(features, aggregated, strict=True)] if "residual" in options else aggregated
    for output, expected in zip(outputs, features, strict=True):
        assert np.abs(expected).max() > 0.1
        np.testing.assert_allclose(output, expected, atol=3e-4, rtol=1e-4)


def test_language_gate_matches_worked_example():
    gate = LanguageGate(2, relu_tanh, use_attention=True, scale=0.5, bias=0.25)
    gate.w.weight.data = torch.tensor([[math.log(3), 0.0]])
    # a = (3/4, 1/4), so s = (0.75, 1). The third token is padding.
    prompt = make_prompt(torch.tensor([[[1.0, 0], [0, 4], [9, 9]]]), [2])
    features = torch.tensor([[2.0, 0], [-4, 1], [0, 0]])  # <s, F> = 1.5, -2, 0
    (values,) = gate([features.T[None, :, None]], prompt)
    assert values.flatten().tolist() == pytest.approx([math.tanh(1.0), 0.0, math.tanh(0.25)])
    assert values.flatten()[1] == 0


def test_union_gate_matches_worked_example():
    gate = UnionGate(2, relu_tanh, bias=1.5)
    gate.conv.weight.data = torch.tensor([1.0, -2.0]).view(1, 2, 1, 1)
    features = torch.tensor([[1.0, 1], [0, 1], [0, 0]])
    assert gate(features.T[None, :, None]).flatten().tolist() == pytest.approx([math.tanh(0.5), 0.0, math.tanh(1.5)])


@pytest.mark.parametrize(
    ("options", "min_fraction", "max_fraction"), [({}, 0, 0.05), ({"gate_scale": 1, "gate_bias": None}, 0.3, 1)]
)
def test_initial_closed_gate_fraction(options, min_fraction, max_fraction):
    torch.manual_seed(0)
    neck = LGFPN(WIRING, depth=1, **options)
    maps = [torch.randn(4, CHANNELS, 64 // level.stride, 96 // level.stride) for level in WIRING.levels.values()]
    neck(make_pyramid(WIRING, maps), make_prompt(torch.randn(4, 5, CHANNELS)))
    assert min_fraction <= neck.diagnostics()["closed_language_1"] <= max_fraction


def make_targets(boxes):
    return Targets(boxes, torch.ones(len(boxes), dtype=torch.bool))


def build_identity_head(head_class, outputs, **options):
    """Build a head on a 32 x 48 canvas with an identity convolution, and its (channels, 2, 3) input."""
    wiring = Wiring({"p4": Level(len(outputs), 16)}, len(outputs), (32, 48))
    head = head_class(wiring, **options)
    head.conv.weight.data = torch.eye(len(outputs))[..., None, None]
    head.conv.bias.data.zero_()
    return head, head.prepare(make_pyramid(wiring, [outputs[None]]))


def test_center_point_head_matches_worked_example():
    outputs = torch.zeros(5, 2, 3)
    # Row 1, column 1 gives offsets (0.75, 0.5) and sizes (0.25, 0.5): center (28, 24), box (22, 16, 34, 32).
    outputs[:, 1, 1] = torch.tensor([math.log(3), 0, -math.log(3), 0, math.log(5)])
    head, pyramid = build_identity_head(CenterPointHead, outputs)
    # The target has center (24, 20), so offsets (0.5, 0.25), and sizes (1/3, 1/2).
    losses = head.loss(pyramid, None, make_targets(torch.tensor([[16.0, 12, 32, 28]])))
    assert losses["loss_cls"].item() == pytest.approx(-math.log(5 / 10))
    assert losses["loss_off"].item() == pytest.approx(5 * (1 / 16 + 1 / 16 + 1 / 144))
    intersection, union, enclosing_area = 10 * 12, 192 + 256 - 120, 18 * 20
    assert losses["loss_giou"].item() == pytest.approx(
        1 - intersection / union + (enclosing_area - union) / enclosing_area
    )
    detections = head.predict(pyramid, None)
    assert detections.boxes.tolist() == [pytest.approx([22, 16, 34, 32])]
    assert detections.scores.item() == pytest.approx(0.5)

    head.cls_loss = "bce"
    losses = head.loss(pyramid, None, make_targets(torch.tensor([[16.0, 12, 32, 28]])))
    assert losses["loss_cls"].item() == pytest.approx(-math.log(5 / 6) + 5 * math.log(2))


def test_center_on_bottom_right_border_is_assigned_to_last_location():
    outputs = torch.zeros(5, 2, 3)
    outputs[4, 1, 2] = 50
    head, pyramid = build_identity_head(CenterPointHead, outputs)
    assert head.loss(pyramid, None, make_targets(torch.tensor([[48.0, 32, 48, 32]])))["loss_cls"] < 1e-6


def test_anchor_head_matches_worked_example():
    outputs = torch.zeros(10, 2, 3)
    # The second anchor, 24 x 16 pixels, of row 0, column 1: center (24, 8), size (30, 16).
    outputs[5:, 0, 1] = torch.tensor([0, 0, math.log(1.25), 0, math.log(11)])
    head, pyramid = build_identity_head(AnchorHead, outputs, scales=[0.1, 0.5], ratios=[1.0])
    box = [9.0, 0, 39, 16]
    assert head.predict(pyramid, None).boxes.tolist() == [pytest.approx(box, abs=1e-5)]
    losses = head.loss(pyramid, None, make_targets(torch.tensor([box])))
    assert [value.item() for value in losses.values()] == pytest.approx([math.log(2), 0, 0], abs=1e-6)


def test_position_embedding_is_normalized_over_unpadded_image():
    padding = torch.ones(1, 3, 5, dtype=torch.bool)
    padding[:, :2, :4] = False
    y, x = 2 * math.pi * 1 / 2, 2 * math.pi * 3 / 4
    expected = [
        function(angle / wavelength) for angle in (y, x) for wavelength in (1, 100) for function in (math.sin, math.cos)
    ]
    assert compute_sine_position_embedding(padding, 8)[0, :, 0, 2].tolist() == pytest.approx(expected, abs=1e-5)
