"""Any component can load pretrained weights and store assets; converters and composite architectures."""

import argparse
import json
from pathlib import Path

import pytest
import torch
from torch import nn

from grounding_zoo import ZooError, build_model
from grounding_zoo.configuration.loader import ConfigOverrides, load_config
from grounding_zoo.engine.model_loader import load_model
from grounding_zoo.models import Stage
from grounding_zoo.models.adapters import huggingface
from grounding_zoo.models.components import collect_assets
from grounding_zoo.models.coverage import load_pretrained_state
from grounding_zoo.registry import FUSIONS, HEADS, NECKS
from grounding_zoo.weights.checkpoint import Checkpoint, read_checkpoint, save_checkpoint
from grounding_zoo.weights.converters import CONVERTERS, ConvertedCheckpoint
from tests.helpers import build_tiny_model, run_train_step
from tests.synthetic_weights import make_state_dict

TINY_CONFIG = "lgfpn_tiny_shapes"
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


class TowerNeck(Stage):
    asset_names = ("architecture",)

    def __init__(self, inputs, model_name, tower, architecture=None):
        from transformers import AutoConfig, SiglipModel

        super().__init__(inputs)
        self.model_name = model_name
        self.tower = tower
        self.architecture = architecture or huggingface.config_to_dict(
            huggingface.load_from_hub(AutoConfig, model_name, "tower", "neck")
        )
        self.body = getattr(SiglipModel(huggingface.config_from_dict(self.architecture, "tower")), tower)
        self.projection = nn.Linear(8, 8)

    def assets(self):
        return {"architecture": self.architecture}

    def load_pretrained(self):
        from transformers import SiglipModel

        huggingface.load_weights(self.body, SiglipModel, self.model_name, "tower", "neck", prefix=self.tower)
        return True


@pytest.fixture
def siglip(monkeypatch):
    from transformers import SiglipConfig, SiglipModel

    monkeypatch.setitem(NECKS.module_dict, "TowerNeck", TowerNeck)
    config = SiglipConfig(text_config=SIZES | {"vocab_size": 9}, vision_config=SIZES | {"image_size": 32})
    model = SiglipModel(config)
    model.save_pretrained("siglip")
    return model


def create_overrides(frozen=False):
    towers = ("text_model", "vision_model")
    return {"model.neck": [dict(type="TowerNeck", model_name="siglip", tower=name, frozen=frozen) for name in towers]}


def test_two_necks_share_one_read_of_a_composite_checkpoint(siglip, monkeypatch):
    calls = []
    from_pretrained = type(siglip).from_pretrained
    monkeypatch.setattr(
        type(siglip), "from_pretrained", lambda *args, **kwargs: calls.append(args) or from_pretrained(*args, **kwargs)
    )
    model = build_model(TINY_CONFIG, create_overrides(frozen=["body"]))
    assert calls == [("siglip",)]
    torch.testing.assert_close(model.neck[0].body.state_dict(), siglip.text_model.state_dict())
    torch.testing.assert_close(model.neck[1].body.state_dict(), siglip.vision_model.state_dict())


def test_freezing_new_layers_of_a_pretrained_neck_is_rejected(siglip):
    with pytest.raises(ZooError, match=r"freezes neck\.0\.projection, neck\.1\.projection, .*would stay random"):
        build_model(TINY_CONFIG, create_overrides(frozen=["projection"]))


def test_neck_is_rebuilt_from_assets_without_its_directory(siglip):
    model = build_model(TINY_CONFIG, create_overrides())
    assets = collect_assets(model)
    assert list(assets) == ["backbone", "prompt_encoder", "neck.0", "neck.1"]
    config = load_config(TINY_CONFIG, ConfigOverrides(create_overrides()))
    save_checkpoint(Checkpoint(model.state_dict(), config.to_dict(), assets), Path("last.pth"))
    Path("siglip").rename("moved")
    loaded, _ = load_model("last.pth", None, ConfigOverrides(), torch.device("cpu"))
    restarted = build_model(TINY_CONFIG, create_overrides() | {"train.weights": "last.pth"})
    for rebuilt in (loaded, restarted):
        torch.testing.assert_close(rebuilt.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "registry", "base_type", "expected_assets"),
    [("fusion", FUSIONS, "FiLM", {"pos_embed": False}), ("head", HEADS, "CenterPointHead", {"offset_weight": 2.0})],
)
def test_fusion_and_head_load_pretrained_weights_and_store_assets(
    monkeypatch, name, registry, base_type, expected_assets
):
    base_class = type(getattr(build_tiny_model({f"model.{name}": {"type": base_type}}), name))

    class PretrainedComponent(base_class):
        asset_names = tuple(expected_assets)

        def assets(self):
            return expected_assets

        def load_pretrained(self):
            state = {key: torch.full_like(tensor, 3) for key, tensor in self.state_dict().items()}
            load_pretrained_state(self, state, "file.pth", name)
            return True

    monkeypatch.setitem(registry.module_dict, "PretrainedComponent", PretrainedComponent)
    model = build_model(TINY_CONFIG, {f"model.{name}": {"type": "PretrainedComponent"}})
    assert {value for parameter in getattr(model, name).parameters() for value in parameter.unique().tolist()} == {3}
    assert model.assets()[name] == expected_assets


@pytest.mark.parametrize(
    ("model_type", "nested_key", "field", "value"),
    [
        ("siglip", "text_config", "num_hidden_layers", 3),
        ("clip", "vision_config", "patch_size", 14),
        ("sam", "mask_decoder_config", "mlp_dim", 64),
        ("grounding-dino", "backbone_config", "window_size", 12),
        ("detr", "backbone_config", "backbone", "resnet18"),
    ],
)
def test_composite_architectures_round_trip(model_type, nested_key, field, value):
    from transformers import CONFIG_MAPPING

    architecture = huggingface.config_to_dict(CONFIG_MAPPING[model_type]())
    architecture[nested_key][field] = value
    architecture[nested_key].pop("use_pretrained_backbone", None)
    assert huggingface.config_to_dict(huggingface.config_from_dict(architecture, "model")) == architecture


def test_config_from_dict_drops_nested_fields_that_download(monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("The architecture loaded a connection."))
    untrusted = {"attn_implementation": "untrusted/kernel", "auto_map": {"AutoModel": "untrusted.Model"}}
    untrusted |= {"_attn_implementation": "untrusted/kernel", "backbone": "untrusted/model", "use_timm_backbone": False}
    config = huggingface.config_from_dict(
        {"model_type": "grounding-dino", "text_config": {"model_type": "bert", **untrusted}, **untrusted}, "model"
    )
    assert "untrusted" not in repr([vars(config), vars(config.text_config), vars(config.backbone_config)])
    for nested in (
        {"model_type": "timm_backbone", "backbone": "hf-hub:untrusted/model"},
        {"model_type": "timm_wrapper"},
    ):
        with pytest.raises(ZooError, match="timm"):
            huggingface.config_from_dict({"model_type": "detr", "backbone_config": nested}, "model")


def test_load_from_hub_restores_logging_settings(small_bert):
    from transformers import AutoConfig
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_info()
    is_progress_enabled = logging.is_progress_bar_enabled()
    try:
        huggingface.load_from_hub(AutoConfig, str(small_bert), "text model", "prompt_encoder")
        with pytest.raises(ZooError):
            huggingface.load_from_hub(AutoConfig, "/no/such", "text model", "prompt_encoder")
        assert logging.get_verbosity() == logging.INFO
        assert logging.is_progress_bar_enabled() == is_progress_enabled and logging.set_tqdm_hook(None) is None
    finally:
        logging.set_verbosity(verbosity)


def test_read_checkpoint_uses_a_plugin_converter(monkeypatch):
    monkeypatch.setattr(CONVERTERS, "_module_dict", dict(CONVERTERS.module_dict))

    @CONVERTERS.register_module()
    def convert_custom(content):
        return ConvertedCheckpoint({"head.conv.bias": content["custom"]}) if "custom" in content else None

    torch.save({"custom": torch.ones(5)}, "file.pth")
    torch.testing.assert_close(read_checkpoint(Path("file.pth")).state_dict, {"head.conv.bias": torch.ones(5)})


@pytest.fixture
def dinov2():
    from transformers import Dinov2Config

    Dinov2Config(hidden_size=8, num_hidden_layers=4, num_attention_heads=2, patch_size=14).save_pretrained("dinov2")
    return {"model.backbone": {"type": "HFBackbone", "model_name": "dinov2"}}


@pytest.mark.parametrize(("size", "side"), [(252, 252), (250, 252), (224, 224), (420, 448)])
def test_default_canvas_is_a_multiple_of_the_patch_size(dinov2, size, side):
    model = build_tiny_model(dinov2 | {"model.image.size": size})
    assert model.canvas.size == (side, side)
    assert run_train_step(model)


def test_variable_canvas_is_padded_to_the_patch_size(dinov2):
    model = build_tiny_model(dinov2 | {"model.image.size": 100, "model.image.max_size": 150})
    assert model.canvas.place((100, 130)).canvas == (112, 140)


def test_indivisible_canvas_error_suggests_a_valid_size(dinov2):
    with pytest.raises(ZooError, match=r"patch size, 14\. Use -o model\.image\.canvas=\[266,140\]"):
        build_tiny_model(dinov2 | {"model.image.canvas": [256, 128]})


@pytest.mark.slow
def test_toist_initializes_from_an_mdetr_training_checkpoint(fixture_directory, capsys):
    manifests = (
        json.loads((fixture_directory / f"parity/toist/manifest{name}.json").read_text()) for name in ("", "_align")
    )
    state = {key: value for manifest in manifests for key, value in make_state_dict(manifest).items()}
    state = {key.removeprefix("detr."): value for key, value in state.items() if key.startswith("detr.")}
    parameter = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([parameter])
    parameter.sum().backward()
    optimizer.step()
    content = {
        "model": {key: torch.zeros(1) for key in state},
        "model_ema": state,
        "optimizer": optimizer.state_dict(),
        "epoch": 39,
        "args": argparse.Namespace(output_dir=Path("/checkpoint/run"), combine_datasets=["flickr"], ema=True),
    }
    path = Path("weights/pretrained_resnet101_checkpoint.pth")
    path.parent.mkdir()
    torch.save(content, path)
    model = build_model("toist-plain_r101_cocotasks")
    path.unlink()
    assert "Randomly initialized: nothing." in capsys.readouterr().err
    assert model.backbone.body.conv1.weight.equal(state["backbone.0.body.conv1.weight"])
    assert model.head.decoder.queries.weight.equal(state["query_embed.weight"])
