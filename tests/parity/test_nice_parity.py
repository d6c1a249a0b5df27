"""NICE against the outputs of its authors' code, under synthetic weights in the layout of their checkpoint."""

import json
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from grounding_zoo import Inferencer, ZooError, build_model
from grounding_zoo.configuration.loader import ConfigOverrides, load_config
from grounding_zoo.data.datasets import SampleIndex, TrainDataset
from grounding_zoo.data.source import DataSource
from grounding_zoo.models.heads.nice.localization import compute_barycenter
from grounding_zoo.models.layers.attention import to_maps
from grounding_zoo.models.prompts.text_encoder import tokenize_texts
from grounding_zoo.structures.boxes import xyxy_to_xywh
from grounding_zoo.weights.converters import nice
from tests.helpers import read_json, record_outputs
from tests.synthetic_weights import make_state_dict

pytestmark = pytest.mark.slow

CANVAS = {"model.image.size": 216, "model.image.canvas": [160, 224]}
FPN = [f"neck.0.body.layer_blocks.{index}" for index in range(4)]
UNUSED = re.compile("visn_fc|cross_layers|single_layers|roi_heads|fpn_wrapper")


def assert_close(actual, expected, atol=1e-4):
    np.testing.assert_allclose(torch.as_tensor(actual).detach().numpy(), expected, atol=atol, rtol=0)


@pytest.fixture(scope="module")
def case(fixture_directory):
    return dict(np.load(fixture_directory / "parity/nice/case.npz"))


@pytest.fixture(scope="module")
def weights(fixture_directory, tmp_path_factory):
    manifest = json.loads((fixture_directory / "parity/nice/manifest.json").read_text())
    # The unused tensors keep their names but not their 160 million values.
    state = make_state_dict(
        {key: {**spec, "shape": [1]} if UNUSED.search(key) else spec for key, spec in manifest.items()}
    )
    content = {"epoch": 3, "optimizer_state": {}, "scheduler_state": {}, "best_val_score": np.float64(0.6)}
    for key, value in state.items():
        component, _, name = key.partition(".")
        content.setdefault(component, {})[name] = value
    path = tmp_path_factory.mktemp("nice") / "model_best.pth"
    torch.save(content, path)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def root(case, tmp_path_factory):
    root = tmp_path_factory.mktemp("png")
    panoptic = json.loads(str(case["panoptic_json"]))
    for directory in ("images/val2017", "annotations/panoptic_segmentation/val2017"):
        (root / directory).mkdir(parents=True)
    for index, (image, annotation) in enumerate(zip(panoptic["images"], panoptic["annotations"], strict=True)):
        Image.fromarray(case[f"image_{index}"]).save(root / "images/val2017" / image["file_name"], "PNG")
        id_map = root / "annotations/panoptic_segmentation/val2017" / annotation["file_name"]
        Image.fromarray(case[f"panoptic_{index}"]).save(id_map)
    (root / "annotations/panoptic_val2017.json").write_text(str(case["panoptic_json"]))
    (root / "annotations/png_coco_val2017.json").write_text(str(case["png_coco_json"]))
    return root


@pytest.fixture(scope="module")
def model(weights):
    """Build the model as `gzoo train --weights` does, with the backbone unfrozen as in the case."""
    unfrozen = {"model.backbone.frozen": False, "model.backbone.freeze_norm": True, "model.neck.frozen": False}
    return build_model("nice_r101_png", {**CANVAS, **unfrozen, "train.weights": str(weights)}).eval()


@pytest.fixture(scope="module")
def batch(model, root):
    samples = DataSource(load_config("nice_r101_png", ConfigOverrides(data_root=root)).dataset).read_and_validate(
        "val", True
    )
    dataset = TrainDataset(samples, model.canvas, [], model.head.targets)
    return SimpleNamespace(samples=samples, **dataset.load_batch([SampleIndex(index, (0,), 0) for index in (0, 1)]))


@torch.no_grad()
def run_forward(model, inputs):
    pyramid, prompt = model.fuse(model.encode_images(inputs), model.encode_prompts(inputs))
    queries, stages = model.head(pyramid, prompt)
    boxes = model.head.predict_boxes(pyramid, queries, *stages[-1])
    return SimpleNamespace(pyramid=pyramid, prompt=prompt, queries=queries, stages=stages, boxes=boxes)


def test_nice_preprocessing_and_targets_match_reference(case, model, batch):
    for index, (height, width) in enumerate(placement.resized for placement in batch.inputs.placements):
        resized = batch.inputs.pixels[index, :height, :width].flip(-1).permute(2, 0, 1)
        np.testing.assert_array_equal(resized, case[f"resized_bgr_{index}"])
    assert_close(model.normalize.mean, case["pixel_mean"], 0)
    assert_close(model.normalize.std, case["pixel_std"], 0)
    for encoding, ids in zip(
        tokenize_texts(model.prompt_encoder.tokenizer, [texts[0] for texts in batch.inputs.texts]),
        case["input_ids"],
        strict=True,
    ):
        assert encoding.ids == ids[ids > 0].tolist()
    result = run_forward(model, batch.inputs)
    numbered = (result.prompt.phrase_tokens.view(2, 6, -1) * torch.arange(1, 7)[:, None]).sum(1)
    np.testing.assert_array_equal(numbered, case["token_phrase"][:, : numbered.shape[1]])
    np.testing.assert_array_equal(result.queries.row, case["query_sample"])
    np.testing.assert_array_equal(result.queries.phrase, case["query_phrase"])

    np.testing.assert_array_equal(batch.targets.masks, case["eval_masks"])
    np.testing.assert_array_equal(batch.targets.masks[result.queries.phrase], case["train_masks"])
    np.testing.assert_array_equal(batch.targets.is_thing, case["phrase_thing"])
    assert [len(r.regions) > 1 for s in batch.samples for r in s.referents] == case["phrase_plural"].tolist()
    assert_close(normalize_boxes(batch.targets.boxes, batch)[result.queries.phrase], case["train_boxes"], 1e-6)


def normalize_boxes(boxes, batch):
    sizes = torch.tensor([placement.resized[::-1] * 2 for placement in batch.inputs.placements])
    return xyxy_to_xywh(boxes) / sizes.repeat_interleave(6, 0)


def check_fpn(outputs, case, prefix=""):
    for level, step in zip("2345", (4, 2, 1, 1), strict=True):
        assert_close(outputs[FPN[int(level) - 2]][:, ::16, ::step, ::step], case[f"{prefix}p{level}"])


def test_nice_features_match_reference(case, model, batch):
    branches = [f"head.semantic_fpn.branches.p{level}" for level in "2345"]
    names = ["backbone.body.maxpool", "backbone", *FPN, "prompt_encoder.body.embeddings", *branches]
    with record_outputs(model, names) as outputs:
        result = run_forward(model, batch.inputs)
    assert_close(outputs["backbone.body.maxpool"][:, ::16, ::2, ::2], case["stem"])
    for level, maps, step, branch in zip("2345", outputs["backbone"], (4, 2, 2, 1), branches, strict=True):
        assert_close(maps[:, ::16, ::step, ::step], case[f"res{level}"])
        assert_close(outputs[branch][:, ::16, ::2, ::2], case[f"neck_p{level}"])
    check_fpn(outputs, case)
    assert_close(to_maps(result.pyramid.extras["pixels"], outputs[branches[0]])[:, ::16], case["pixel_features"])

    at_queries = case["token_phrase"].nonzero()
    assert_close(outputs["prompt_encoder.body.embeddings"][at_queries][:, ::8], case["bert_embeddings"])
    assert_close(result.prompt.tokens[at_queries], case["bert_output"])
    for index, (vectors, logits) in enumerate(result.stages):
        assert_close(vectors, case[f"queries_{index}"])
        assert_close(logits, case["logits_s8"][index], 2e-4)
    assert_close(model.head.upsample_logits(logits, result.pyramid), case["logits_s4"], 2e-4)
    assert_close(result.pyramid.extras["offsets"], case["offsets"])
    assert_close(compute_barycenter(logits, "binary") / torch.tensor([28, 20]), case["barycenters"])
    assert_close(result.boxes, case["query_boxes"])


def test_nice_losses_and_gradients_match_reference(case, model, batch):
    total, terms = model.parse_losses(model.loss(batch.inputs, batch.targets))
    for name in ("loss_bce", "loss_dice", "loss_smooth_l1", "loss_giou"):
        assert_close(terms[name], case[name].sum(), 1e-5)
    assert_close(total, case["loss_total"], 1e-5)
    parameters = []
    for key in case["grad_keys"]:
        component, _, name = key.partition(".")
        (parameter_name,) = nice.convert(
            {**{component: {} for component in nice.RULES}, component: {name: torch.zeros(1)}}
        ).state_dict
        parameters.append(model.get_parameter(parameter_name))
    norms = [gradient.norm() for gradient in torch.autograd.grad(total, parameters)]
    np.testing.assert_allclose(norms, case["grad_norms"], rtol=1e-3)


@pytest.mark.parametrize(
    ("variant", "pixel_shift", "offset_shift"), [("inside", 0, 0), ("full", 1, 2), ("empty", -1, 0)]
)
def test_nice_variants_match_reference(case, weights, batch, variant, pixel_shift, offset_shift):
    overrides = CANVAS | ({"model.head.attend": "inside"} if variant == "inside" else {})
    model = Inferencer("nice_r101_png", weights, "cpu", overrides=overrides).model
    model.head.semantic_fpn.output[1].bias.data += pixel_shift
    model.head.localization.conv.bias.data += offset_shift
    result = run_forward(model, batch.inputs)
    assert_close(result.stages[3][0][:, ::4], case[f"{variant}_queries_3"])
    assert_close(result.stages[3][1], case[f"{variant}_logits_s8"], 2e-4)
    if variant != "inside":
        assert_close(result.boxes, case[f"{variant}_query_boxes"])


def test_nice_predictions_match_reference(case, weights, batch):
    model = Inferencer("nice_r101_png", weights, "cpu", overrides=CANVAS).model
    with pytest.raises(ZooError, match=r"trained with model\.head\.attend=outside"):
        Inferencer("nice-paper_r101_png", weights)
    assert_close(run_forward(model, batch.inputs).stages[3][1], case["logits_s8"][3], 2e-4)
    predictions = model.predict(batch.inputs)
    np.testing.assert_array_equal(
        torch.cat([prediction.canvas_masks for prediction in predictions]) > 0, case["phrase_masks"]
    )
    assert_close(
        normalize_boxes(torch.cat([prediction.canvas_boxes for prediction in predictions]), batch), case["phrase_boxes"]
    )


def test_nice_average_recall_matches_reference(gzoo, case, weights, root):
    options = [f"{key}={value}" for key, value in CANVAS.items()]
    gzoo("test", "nice_r101_png", "--weights", weights, "--data-root", root, "--json", "ar.json", "-o", *options)
    scores = {name: value / 100 for name, value in read_json("ar.json").items()}
    groups = ["", "_singulars", "_plurals", "_things", "_stuff"]
    assert_close([scores[f"mask_ar{group}"] for group in groups], case["mask_ar"], 2e-5)
    assert_close([scores[f"box_ar{group}"] for group in groups], case["box_ar_union"], 2e-5)
    assert_close(scores["box_ar_last_segment"], case["box_ar_last"][0], 2e-5)


def test_nice_initializes_from_detectron2_pickle(case, fixture_directory, batch, small_bert, capsys):
    state = make_state_dict(json.loads((fixture_directory / "parity/nice/manifest_panoptic_fpn.json").read_text()))
    with open("model_final_cafdb1.pkl", "wb") as file:
        pickle.dump({"model": {key: value.numpy() for key, value in state.items()}, "__author__": "x"}, file, 2)
    overrides = {
        **CANVAS,
        "train.weights": "model_final_cafdb1.pkl",
        "model.prompt_encoder.model_name": str(small_bert),
    }
    model = build_model("nice_r101_png", overrides).eval()
    assert "Randomly initialized: head." in capsys.readouterr().err
    with record_outputs(model, FPN) as outputs, torch.no_grad():
        model.encode_images(batch.inputs)
    check_fpn(outputs, case, "pkl_")
    with pytest.raises(ZooError, match=r"require model\.backbone\.style=caffe"):
        build_model("nice_r101_png", {**overrides, "model.backbone.style": "pytorch"})
    with pytest.raises(ZooError, match="Missing keys"):
        Inferencer("nice_r101_png", "model_final_cafdb1.pkl", overrides=overrides)
