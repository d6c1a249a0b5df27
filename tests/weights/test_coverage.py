"""Every weight loader loads the tensors of the file, or raises an error that names the cause."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from mmengine import ConfigDict
from mmengine.logging import MessageHub
from mmengine.model import PretrainedInit
from safetensors.torch import load_file, save_file

from grounding_zoo import Inferencer, ZooError, build_model
from grounding_zoo.compat.checkpoints import patch_checkpoint_reader
from grounding_zoo.configuration.loader import ConfigOverrides, load_config
from grounding_zoo.engine.model_init import ModelInitializer
from grounding_zoo.models.backbones import HFBackbone, MMDetBackbone, TimmBackbone
from grounding_zoo.models.prompts import HFTextEncoder
from grounding_zoo.weights.checkpoint import Checkpoint, save_checkpoint

TINY_CONFIG = "lgfpn_tiny_shapes"
CANVAS = (64, 64)
RESNET = {"depth": 18, "base_channels": 4, "stem_channels": 4}
SWIN = {"embed_dims": 6, "depths": [1, 1], "num_heads": [1, 2], "strides": [4, 2], "out_indices": [0, 1]}


def randomize_state(module):
    """Return a state dict in which no learned tensor has its initial value."""
    state = module.state_dict()
    return {key: torch.rand(value.shape) if value.is_floating_point() else value for key, value in state.items()}


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_loaded(module, expected):
    state = module.state_dict()
    torch.testing.assert_close(state, {key: expected[key] for key in state}, atol=0, rtol=0)


def load_timm(path, model_name="test_resnet", **options):
    backbone = TimmBackbone(CANVAS, model_name, str(path), **options)
    assert backbone.load_pretrained()
    return backbone.body


def load_mmdet(init_cfg, name="ResNet", arguments=RESNET):
    backbone = MMDetBackbone(CANVAS, name, init_cfg, **arguments)
    assert backbone.load_pretrained() and backbone.freeze_norm
    return backbone.body


def load_mmdet_file(path, **options):
    return load_mmdet({"type": "Pretrained", "checkpoint": path}, **options)


@pytest.fixture(scope="module")
def states():
    return {
        load_timm: randomize_state(timm.create_model("test_resnet")),
        load_mmdet_file: randomize_state(MMDetBackbone(CANVAS, "ResNet", **RESNET).body),
    }


@pytest.mark.parametrize("load", [load_timm, load_mmdet_file])
@pytest.mark.parametrize("prefix", ["", "backbone.", "module.", "_orig_mod.", "module.encoder_q.", "backbone.body."])
def test_backbone_loads_under_an_unambiguous_prefix(states, load, prefix):
    torch.save({"model": add_prefix(prefix, states[load]) | {"neck.conv1.weight": torch.ones(1)}}, "file.pth")
    assert_loaded(load("file.pth"), states[load])


@pytest.mark.parametrize("load", [load_timm, load_mmdet_file])
def test_backbone_rejects_a_file_that_does_not_cover_it(states, load):
    state = states[load]
    cases = {
        "ambiguous.*'student.', 'teacher.'": add_prefix("student.", state) | add_prefix("teacher.", state),
        r"Missing keys \(1\): bn1.running_var": {key: state[key] for key in state if key != "bn1.running_var"},
        r"bn1.weight is \[1\], not": state | {"bn1.weight": torch.ones(1)},
        r"Unexpected keys \(1\): layer1.2.conv1.weight": state | {"layer1.2.conv1.weight": torch.ones(1)},
        r"Missing keys \(\d+\): conv1": {"other.weight": torch.ones(1)},
    }
    for message, content in cases.items():
        torch.save(content, "file.pth")
        with pytest.raises(ZooError, match=message):
            load("file.pth")


@pytest.mark.parametrize("model_name", ["test_resnet", "test_convnext", "test_vit"])
def test_timm_backbone_loads_a_native_checkpoint_and_work_directory(model_name):
    expected = randomize_state(TimmBackbone(CANVAS, model_name, False).body)
    save_checkpoint(Checkpoint(add_prefix("backbone.body.", expected), {}), Path("run/last.pth"))
    for path in ("run/last.pth", "run"):
        assert_loaded(load_timm(path, model_name), expected)


def test_timm_loader_renames_stages_and_resizes_position_embeddings():
    convnext = randomize_state(timm.create_model("test_convnext", num_classes=3))
    vit = randomize_state(timm.create_model("test_vit"))
    torch.save(add_prefix("backbone.", convnext), "convnext.pth")
    torch.save(add_prefix("backbone.", vit), "vit.pth")
    assert_loaded(load_timm("convnext.pth", "test_convnext").stages_2, select_submodule_state(convnext, "stages.2."))
    body = load_timm("vit.pth", "test_vit")
    assert_loaded(body.model.blocks, select_submodule_state(vit, "blocks."))
    assert body.model.pos_embed.shape[1] == 4 * 4 + 1


def select_submodule_state(state, prefix):
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def test_incomplete_npz_file_is_rejected():
    np.savez("file.npz", cls=np.zeros((1, 1, 64)))
    with pytest.raises(ZooError, match="Cannot load the pretrained weights of test_vit"):
        load_timm("file.npz", "test_vit")


def test_timm_hub_loader_checks_coverage(states, monkeypatch):
    state = dict(states[load_timm])
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(state))
    backbone = TimmBackbone(CANVAS, "test_resnet")
    backbone.load_pretrained()
    assert_loaded(backbone.body, state)
    del state["bn1.bias"]
    with pytest.raises(ZooError, match=r"Missing keys \(1\): bn1\.bias"):
        backbone.load_pretrained()


PRETRAINED = {"type": "Pretrained", "checkpoint": "epoch_1.pth", "prefix": "backbone"}


@pytest.mark.parametrize(
    "init_cfg",
    [
        PRETRAINED,
        ConfigDict(PRETRAINED),
        [PRETRAINED],
        [PRETRAINED, {"type": "mmdet.Constant", "val": 2, "layer": "Conv2d"}],
        PRETRAINED | {"prefix": "backbone.", "map_location": "cpu"},
        PRETRAINED | {"type": "mmdet.Pretrained"},
        PRETRAINED | {"type": "mmengine.Pretrained"},
        PRETRAINED | {"type": PretrainedInit},
        PRETRAINED | {"_scope_": "mmdet"},
        {"checkpoint": "epoch_1.pth", "prefix": "backbone"},
    ],
)
def test_every_form_of_init_cfg_loads_a_runner_checkpoint(states, init_cfg):
    expected = states[load_mmdet_file]
    message_hub = MessageHub("coverage")
    message_hub.update_scalar("train/loss", 1.0)
    other = {key: torch.zeros_like(value) for key, value in expected.items()}
    state = add_prefix("backbone.", expected) | add_prefix("teacher.", other)
    torch.save({"state_dict": state, "message_hub": message_hub.state_dict()}, "epoch_1.pth")
    assert_loaded(load_mmdet(init_cfg), expected)


def test_init_cfg_overrides_apply_to_their_submodules(states):
    expected = states[load_mmdet_file]
    torch.save(expected, "file.pth")
    overrides = [
        {"name": "conv1", "type": "Constant", "val": 3},
        {"name": "layer2", "type": "Pretrained", "checkpoint": "layer.pth"},
    ]
    layer = randomize_state(load_mmdet_file("file.pth").layer2)
    torch.save(layer, "layer.pth")
    body = load_mmdet({"type": "Pretrained", "checkpoint": "file.pth", "override": overrides})
    assert_loaded(body, expected | add_prefix("layer2.", layer) | {"conv1.weight": torch.full((4, 3, 7, 7), 3.0)})


@pytest.mark.parametrize(
    ("init_cfg", "message"),
    [
        (PRETRAINED, "prefix='backbone', but the keys in epoch_1.pth start with bn1, conv1"),
        (PRETRAINED | {"prefx": "a"}, "Did you mean 'prefix'"),
        ({"type": "Pretrained"}, "requires checkpoint="),
        ("epoch_1.pth", "must be a dict or a list of dicts"),
    ],
)
def test_invalid_init_cfg_names_the_cause(states, init_cfg, message):
    torch.save(states[load_mmdet_file], "epoch_1.pth")
    with pytest.raises(ZooError, match=message):
        load_mmdet(init_cfg)


def test_added_layers_and_removed_stages_need_no_weights(states):
    expected = states[load_mmdet_file]
    torch.save(expected | {"conv1.bias": torch.ones(4)}, "file.pth")  # as in detectron's converted ResNets
    stages = {"num_stages": 2, "strides": (1, 2), "dilations": (1, 1), "out_indices": (0, 1)}
    assert_loaded(load_mmdet_file("file.pth", arguments=RESNET | stages), expected)
    arguments = RESNET | {"depth": 50}
    torch.save(expected := randomize_state(MMDetBackbone(CANVAS, "ResNet", **arguments).body), "file.pth")
    arguments |= {"dcn": {"type": "DeformableConv2d"}, "stage_with_dcn": (False, False, False, True)}
    conv = load_mmdet_file("file.pth", arguments=arguments).layer4[0].conv2
    assert conv.weight.equal(expected["layer4.0.conv2.weight"]) and not conv.conv_offset.weight.any()


@pytest.mark.parametrize("convert_weights", [False, True])
def test_swin_loads_converted_and_original_checkpoints(convert_weights):
    arguments = SWIN | {"convert_weights": convert_weights}
    expected = randomize_state(MMDetBackbone(CANVAS, "SwinTransformer", **SWIN).body)
    torch.save({"state_dict": add_prefix("backbone.", expected)}, "converted.pth")
    assert_loaded(load_mmdet_file("converted.pth", name="SwinTransformer", arguments=arguments), expected)
    original = {key: value for key, value in expected.items() if not key.startswith("norm")}
    names = {"ffn.layers.0.0": "mlp.fc1", "ffn.layers.1": "mlp.fc2", "w_msa.": "", "stages": "layers", "jection": "j"}
    for old, new in names.items():
        original = {key.replace(old, new): value for key, value in original.items()}
    torch.save({"model": original | {"layers.0.blocks.0.attn_mask": torch.ones(1)}}, "original.pth")
    if convert_weights:
        body = load_mmdet_file("original.pth", name="SwinTransformer", arguments=arguments)
        assert body.stages[1].blocks[0].ffn.layers[1].weight.equal(original["layers.1.blocks.0.mlp.fc2.weight"])
    else:
        with pytest.raises(ZooError, match="Missing keys"):
            load_mmdet_file("original.pth", name="SwinTransformer", arguments=arguments)


def test_urls_with_one_file_name_do_not_share_a_cache_entry(tmp_path, monkeypatch):
    from mmengine.runner import CheckpointLoader

    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, path: Path(path).write_text(url))
    urls = ["https://example.invalid/a/best.pth", "https://example.invalid/b/best.pth"]
    with patch_checkpoint_reader(Path.read_text):
        assert [CheckpointLoader.load_checkpoint(url) for url in urls] == urls


def test_checkpoint_with_a_scoped_init_cfg_loads():
    backbone = {"type": "mmdet.ResNet", **RESNET, "init_cfg": [PRETRAINED | {"type": "mmdet.Pretrained"}]}
    overrides = {"model.backbone": backbone}
    model = build_model(TINY_CONFIG, overrides, pretrained=False)
    config = load_config(TINY_CONFIG, ConfigOverrides(overrides))
    save_checkpoint(Checkpoint(model.state_dict(), config.to_dict(), model.assets()), Path("last.pth"))
    assert Inferencer("last.pth", device="cpu").config.model.backbone["init_cfg"] == backbone["init_cfg"]


@pytest.mark.parametrize("kind", ["text", "vision"])
def test_transformers_loader_rejects_missing_and_mismatched_keys(small_bert, kind):
    from transformers import Dinov2Config, Dinov2Model

    if kind == "text":
        shutil.copytree(small_bert, "model")
        component = HFTextEncoder(8, "model")
        key = "embeddings.LayerNorm.bias"
    else:
        Dinov2Model(Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=2)).save_pretrained("model")
        component = HFBackbone(CANVAS, "model")
        key = "embeddings.cls_token"
    path = Path("model/model.safetensors")
    state = {name: torch.rand(value.shape) for name, value in load_file(path).items()}
    save_file(add_prefix("module.", state), path)
    assert component.load_pretrained()
    assert component.body.state_dict()[key].equal(state[key])
    save_file({name: value for name, value in state.items() if name != key}, path)
    with pytest.raises(ZooError, match=rf"Missing keys \(1\): {key}"):
        component.load_pretrained()
    save_file(state | {key: torch.ones(1)}, path)
    with pytest.raises(ZooError, match=rf"{key} is \[1\], not"):
        component.load_pretrained()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model."])
def test_full_model_weights_load_under_a_prefix(prefix):
    from grounding_zoo.engine.model_loader import load_model

    expected = randomize_state(build_model(TINY_CONFIG))
    torch.save({"model": add_prefix(prefix, expected)}, "file.pth")
    assert_loaded(build_model(TINY_CONFIG, {"train.weights": "file.pth"}), expected)
    assert_loaded(load_model(TINY_CONFIG, Path("file.pth"), ConfigOverrides(), torch.device("cpu"))[0], expected)


def test_require_complete_rejects_missing_keys():
    state = build_model(TINY_CONFIG).state_dict()
    torch.save({key: value for key, value in state.items() if key != "head.conv.bias"}, "file.pth")
    initializer = ModelInitializer(load_config(TINY_CONFIG, ConfigOverrides({"train.weights": "file.pth"})))
    with pytest.raises(ZooError, match=r"Missing keys \(1\): head\.conv\.bias"):
        initializer.load_weights(require_complete=True)


@pytest.mark.slow
def test_hub_backbones_have_the_published_weights():
    from transformers import AutoModel

    backbone = TimmBackbone(CANVAS, "resnet18.a1_in1k")
    backbone.load_pretrained()
    assert_loaded(backbone.body, timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
    for name in ("facebook/dinov2-small", "microsoft/resnet-50"):
        backbone = HFBackbone(CANVAS, name)
        backbone.load_pretrained()
        assert_loaded(backbone.body, AutoModel.from_pretrained(name).state_dict())
