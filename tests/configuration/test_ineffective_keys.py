"""A key that would have no effect is an error."""

from pathlib import Path

import pytest

from grounding_zoo import ZooError
from grounding_zoo.configuration.loader import ConfigOverrides, load_config
from grounding_zoo.engine.optim import build_optimization
from grounding_zoo.models.builder import build_model_from_config

TINY = "lgfpn_tiny_shapes"


@pytest.fixture(scope="module")
def model():
    return build_model_from_config(load_config(TINY).model)


def build_optimizer(model, optim_wrapper, param_scheduler=()):
    config = load_config(
        TINY, ConfigOverrides({"optim_wrapper": optim_wrapper, "param_scheduler": list(param_scheduler)})
    )
    return build_optimization([model], config, "fp32", 10, 10)[0].optimizer


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.image.pad_to": 32},
        {"model.image.size": 256, "model.image.canvas": (128, 128)},
        {"model.image.size": 256, "model.image.max_size": 128},
        {"model.classes": "coco"},
        {"dataset.held_out_in_training": "absent"},
        {"dataset.shots": 5},
        {"dataset.min_pixels": 5},
        {"train.best_by": "Acc@0.5", "train.keep": 0},
    ],
)
def test_ineffective_override_is_rejected(overrides):
    with pytest.raises(ZooError, match=f"{next(iter(overrides))}=.* has no effect"):
        load_config(TINY, ConfigOverrides(overrides))


def test_ineffective_key_in_a_file_is_rejected():
    Path("config.py").write_text(f"extends = '{TINY}'\nmodel = dict(image=dict(pad_to=32))")
    with pytest.raises(ZooError, match=r"pad_to=32 has no effect: it requires model\.image\.max_size"):
        load_config("config.py")
    assert load_config("config.py", ConfigOverrides({"model.image.max_size": 256})).model.image.pad_to == 32


def test_inherited_key_may_become_unused():
    Path("config.py").write_text("extends = 'upsnet_r18_coco'\nmodel = dict(image=dict(max_size=None))")
    assert load_config("config.py").model.image.max_size is None
    assert load_config("upsnet_r18_coco", ConfigOverrides({"model.image.max_size": None})).model.image.max_size is None
    assert load_config("cyctr_tiny_shapes", ConfigOverrides({"dataset.shots": 5})).dataset.shots == 5


@pytest.mark.parametrize(
    ("paramwise", "expected"),
    [
        ({"layer_decay": 0.7}, r"Unknown key in optim_wrapper\.paramwise_cfg 'layer_decay'"),
        ({"flat_decay_mult": 0}, "weight_decay, which the config does not set"),
        ({"dcn_offset_lr_mult": 0.1}, "conv_offset"),
        ({"custom_keys": {"backbone": {"lr_mul": 0.1}}}, "Did you mean 'lr_mult'"),
        ({"custom_keys": {"backbone": 0.1}}, "must be a dict"),
        ({"custom_keys": {"backbone": {"lr_mult": 0.1, "lr": 0.1}}}, "both lr_mult and lr"),
        ({"custom_keys": {"backbone": {"body": {"lr_mult": 0.1}}}}, "must be one string"),
        ({"custom_keys": {"bakbone": {"lr_mult": 0.1}}}, "Did you mean 'backbone'"),
        ({"custom_keys": {"text_encoder": {"lr_mult": 0.1}}}, "Did you mean 'prompt_encoder'"),
        ({"custom_keys": {"backbone.layer4": {"lr_mult": 0.1}}}, r"Did you mean 'backbone\.body\.layer4'"),
    ],
)
def test_invalid_paramwise_cfg_is_rejected(model, paramwise, expected):
    with pytest.raises(ZooError, match=expected):
        build_optimizer(model, {"paramwise_cfg": paramwise})


def test_custom_keys_of_other_variants_are_allowed(model):
    custom_keys = {key: {"lr_mult": 3} for key in ("conv_offset", "token_logits", "head.alignment", "neck.path")}
    custom_keys["backbone"] = {"lr_mult": 0.5, "eps": 0.25}
    groups = build_optimizer(model, {"paramwise_cfg": {"custom_keys": custom_keys}}).param_groups
    assert [(group["lr"], group["eps"]) for group in groups] == [(1e-4, 1e-8), (5e-5, 0.25)]


@pytest.mark.parametrize(
    ("optim_wrapper", "expected"),
    [
        ({"optimizer": {"type": "AdamW", "lr": "1e-4"}}, r"optimizer\.lr is the string '1e-4'"),
        ({"optimizer": {"type": "AdamW", "weight_decy": 0}}, "Did you mean 'weight_decay'"),
        ({"separate": {"head": {"optimizer": "SGD", "paramwise_cfg": {"layer_decay": 1}}}}, "layer_decay"),
        ({"separate": {"head": {"optimizer": "SGD"}, "head.conv": {"optimizer": "SGD"}}}, "two optimizers"),
    ],
)
def test_invalid_optimizer_is_rejected(model, optim_wrapper, expected):
    with pytest.raises(ZooError, match=expected):
        build_optimizer(model, optim_wrapper)


def test_foreach_disables_the_fused_default(model):
    optimizer = build_optimizer(model, {"optimizer": {"type": "AdamW", "foreach": True}})
    assert (optimizer.defaults["foreach"], optimizer.defaults["fused"]) == (True, False)


def test_fractional_milestone_is_rejected(model):
    with pytest.raises(ZooError, match=r"must be integers, but one is 0\.7"):
        build_optimizer(model, {}, [{"type": "MultiStepLR", "milestones": [0.7], "by_epoch": False}])


def test_info_checks_the_optimizer(gzoo):
    assert "layer_decay" in gzoo.expect_error("info", TINY, "-o", "optim_wrapper.paramwise_cfg.layer_decay=0.7")
