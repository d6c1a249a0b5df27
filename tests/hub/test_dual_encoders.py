"""SigLIP and CLIP as a backbone and as text encoders, against transformers' processor and model."""

import shutil

import pytest
import torch

from grounding_zoo import Inferencer, ZooError, build_model
from grounding_zoo.structures.text import Text
from tests.helpers import build_tiny_model, make_inputs, make_random_image

REAL_SIGLIP = "google/siglip-base-patch16-224"
TEXTS = ["the red circle", "a man"]


@pytest.fixture(params=["small_siglip", "small_clip"])
def model_name(request):
    return request.getfixturevalue(request.param)


def get_encoder_overrides(model_name, size=32):
    return {
        "model.image.size": size,
        "model.backbone": {"type": "HFBackbone", "model_name": model_name},
        "model.prompt_encoder": {"type": "HFTextEncoder", "model_name": model_name},
    }


@torch.no_grad()
def assert_matches_transformers(model_name, size, texts):
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    model = build_model("lgfpn_tiny_shapes", get_encoder_overrides(model_name, size)).eval()
    reference = AutoModel.from_pretrained(model_name).eval()
    image = make_random_image(size, size)
    batch = model.to_batch(make_inputs(model, (image, texts)))

    pixel_values = AutoImageProcessor.from_pretrained(model_name)(image, return_tensors="pt")["pixel_values"]
    features = model.extract_backbone_features(batch.images)[-1].flatten(2).mT
    expected_features = reference.vision_model(pixel_values).last_hidden_state[:, -features.shape[1] :]
    torch.testing.assert_close(features, expected_features, atol=1e-3, rtol=1e-3)

    prompt = model.encode_prompts(batch)
    is_siglip = reference.config.model_type == "siglip"
    tokens = AutoTokenizer.from_pretrained(model_name)(texts, padding="max_length" if is_siglip else True)
    ids = torch.tensor(tokens["input_ids"])
    mask = None if is_siglip else torch.tensor(tokens["attention_mask"])
    expected_tokens = reference.text_model(ids, mask).last_hidden_state[:, : prompt.tokens.shape[1]]
    torch.testing.assert_close(prompt.tokens[prompt.mask], expected_tokens[prompt.mask], atol=1e-4, rtol=1e-4)


def test_dual_encoder_matches_transformers(model_name):
    assert_matches_transformers(model_name, 32, TEXTS)


@pytest.mark.slow
def test_real_siglip_matches_transformers_with_its_sentencepiece_tokenizer():
    assert_matches_transformers(REAL_SIGLIP, 224, ["The man's  RED hat, 2nd from left!", "black/white <dog>", "café"])


@torch.no_grad()
def test_phrase_encoder_embeds_each_phrase_as_transformers_does(model_name):
    from transformers import AutoModel, AutoTokenizer

    overrides = {"model.prompt_encoder": {"type": "PhraseEncoder", "model_name": model_name}}
    encoder = build_model("lgfpn_tiny_shapes", overrides).prompt_encoder.eval()
    prompt = encoder(encoder.build_text_collator()([[Text.parse("[a man] rides [the red horse]")]]))

    reference = AutoModel.from_pretrained(model_name).eval()
    length = reference.config.text_config.max_position_embeddings
    ids = AutoTokenizer.from_pretrained(model_name)(["a man", "the red horse"], padding="max_length", max_length=length)
    expected = reference.get_text_features(torch.tensor(ids["input_ids"])).pooler_output
    torch.testing.assert_close(prompt.pooled, torch.nn.functional.normalize(expected))


@torch.no_grad()
def test_cached_text_features_equal_uncached_ones(small_siglip):
    overrides = get_encoder_overrides(small_siglip) | {"model.prompt_encoder.frozen": True}
    model = build_model("lgfpn_tiny_shapes", overrides)
    inputs = make_inputs(model, (make_random_image(32, 32), TEXTS))
    expected = model.encode_prompts(inputs)
    calls = []
    model.prompt_encoder.body.register_forward_hook(lambda *_: calls.append(1))
    with model.cache_features(1):
        for _ in range(2):
            actual = model.encode_prompts(inputs)
            torch.testing.assert_close(actual.tokens[actual.mask], expected.tokens[expected.mask])
    assert len(calls) == len(TEXTS)


@pytest.mark.slow
def test_dual_encoder_checkpoint_loads_without_its_source(model_name, gzoo, shapes, scene):
    shutil.copytree(model_name, "encoder")
    options = [f"{key}={value}" for key, value in get_encoder_overrides("encoder", 64).items()]
    gzoo("train", "lgfpn_tiny_shapes", "--data-root", shapes, "--work-dir", "run", "--max-iters", 1, "-o", *options)
    expected = Inferencer("run")(scene, TEXTS).records()
    shutil.rmtree("encoder")
    gzoo("export", "run", "exported")
    assert Inferencer("exported")(scene, TEXTS).records() == expected


def test_other_composite_model_is_rejected_as_text_encoder(small_sam, small_siglip):
    shutil.copytree(small_siglip, "sam")
    shutil.copy(f"{small_sam}/config.json", "sam")
    with pytest.raises(ZooError, match="not the composite model 'sam'"):
        build_tiny_model({"model.prompt_encoder": {"type": "HFTextEncoder", "model_name": "sam"}})
