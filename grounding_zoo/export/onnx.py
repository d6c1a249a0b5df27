"""Exports a text-prompted model to ONNX, for one image and one text with any number of tokens and phrases."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grounding_zoo.errors import ZooError, require_extra, summarize_exception
from grounding_zoo.io.files import atomic_write
from grounding_zoo.io.outputs import require_writable
from grounding_zoo.models.components import get_components
from grounding_zoo.models.model import GroundingModel
from grounding_zoo.models.prompts.text_encoder import TextEncoder
from grounding_zoo.models.prompts.word_encoder import WordEncoder
from grounding_zoo.structures.batch import Batch, ImageBatch, TokenBatch
from grounding_zoo.structures.sample import Size
from grounding_zoo.utils.runtime import override_log_level

OPSET_VERSION = 18


class OnnxExportWrapper(nn.Module):
    """Runs the model from the padded image to the head's detections, with only tensors as inputs and outputs."""

    def __init__(self, model: GroundingModel, canvas: Size) -> None:
        super().__init__()
        self.model = model
        self.canvas = canvas

    def forward(self, pixels: Tensor, size: Tensor, ids: Tensor, special: Tensor, phrases: Tensor) -> dict[str, Tensor]:
        """Predict for one image and one text. The argument names and the result's keys are the graph's names.

        Args:
            pixels: (H, W, 3) float RGB values from 0 to 255, resized and padded to the canvas.
            size: (2,) height and width of the resized image, without padding.
            ids: (T,) token IDs.
            special: (T,) bool, True for special tokens.
            phrases: (P, T) bool, True for the tokens of each phrase.

        Returns:
            "boxes", (N, 4) xyxy in canvas pixels, and "phrase", (N,) phrase indices. Also "scores" and "masks", with
            one row for each box, if the head predicts them.
        """
        height, width = self.canvas
        padding = (torch.arange(height) >= size[0])[:, None] | (torch.arange(width) >= size[1])
        phrase_prompt = torch.zeros_like(phrases[:, 0], dtype=torch.long)
        batch = Batch(
            ImageBatch(pixels[None], size[None], padding[None]),
            TokenBatch(
                ids[None], torch.ones_like(special)[None], special[None], phrase_prompt[:1], phrases, phrase_prompt
            ),
        )
        pyramid, prompt = next(self.model.extract_features(batch))
        detections = self.model.head.predict(pyramid, prompt)
        rows = torch.arange(detections.boxes.shape[0])
        outputs = {
            "boxes": detections.boxes,
            "phrase": rows if detections.phrase is None else detections.phrase,
            "scores": detections.scores,
            "masks": self.model.head.predict_masks(pyramid, detections, rows),
        }
        return {name: values for name, values in outputs.items() if values is not None}


class NativeGRU(nn.Module):
    """Exports a one-layer bidirectional GRU as ONNX's GRU operator. PyTorch's exporter would unroll it."""

    def __init__(self, gru: nn.GRU) -> None:
        super().__init__()
        self.hidden_size = gru.hidden_size

        def stack_directions(name: str) -> Tensor:
            stacked = torch.stack([gru.get_parameter(f"{name}_l0{suffix}") for suffix in ("", "_reverse")])
            reset, update, new = stacked.chunk(3, dim=1)
            return torch.cat([update, reset, new], dim=1)  # ONNX's gate order

        biases = torch.cat([stack_directions("bias_ih"), stack_directions("bias_hh")], dim=1)
        self.weights = nn.ParameterList(
            [stack_directions("weight_ih"), stack_directions("weight_hh"), biases]
        ).requires_grad_(False)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        """Map (1, T, C) inputs to (1, T, 2 * hidden_size) states."""
        attributes: dict[str, Any] = {
            "hidden_size": self.hidden_size,
            "direction": "bidirectional",
            "linear_before_reset": 1,
        }
        inputs = [x.transpose(0, 1), *self.weights]
        shape = (x.shape[1], 2, 1, self.hidden_size)
        states = torch.onnx.ops.symbolic("::GRU", inputs, attributes, dtype=x.dtype, shape=shape, version=OPSET_VERSION)
        return states.flatten(1)[None], None


def check_onnx_output(path: Path) -> None:
    """Reject an output path that is not writable, or that holds anything but an earlier export."""
    require_extra("onnx", "onnx", "onnxscript")
    require_writable(path)
    if not path.exists():
        return
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(OSError, DecodeError):
        if {"tokenizer", "canvas"} <= {entry.key for entry in onnx.load(path, load_external_data=False).metadata_props}:
            return
    raise ZooError(f"{path} exists and was not exported by Grounding Zoo. Pass another path.")


def export_onnx(model: GroundingModel, path: Path, image_size: Size | None = None) -> None:
    """Write ``model`` as an ONNX file, with its tokenizer and canvas settings as metadata.

    Args:
        model: The model. It is modified in place, and cannot be used afterward.
        path: The output file.
        image_size: The height and width of the original images. Required for a variable canvas, and rejected otherwise.
    """
    if model.canvas.size is not None and image_size is not None:
        raise ZooError(f"--image-size does not apply: this model has a fixed canvas of {model.canvas.size}.")
    _check_exportable(model)
    if model.canvas.size is None and image_size is None:
        raise ZooError("This model has a variable canvas, but ONNX needs a fixed one. Pass --image-size WIDTH HEIGHT.")
    placement = model.canvas.place(image_size or model.canvas.bounds)
    wrapper = OnnxExportWrapper(model.eval().requires_grad_(False), placement.canvas).eval()
    encoder = model.prompt_encoder
    assert isinstance(encoder, TextEncoder)
    token_count = min(5, encoder.max_tokens)
    example_inputs = {
        "pixels": torch.zeros(*placement.canvas, 3),
        "size": torch.tensor(placement.resized),
        "ids": torch.full([token_count], 2),
        "special": torch.arange(token_count) == 0,
        "phrases": torch.ones(3, token_count, dtype=torch.bool),
    }
    tokens = torch.export.Dim("tokens", max=encoder.max_tokens)
    phrases = torch.export.Dim("phrases")
    dynamic_shapes = {
        "pixels": {},
        "size": {},
        "ids": {0: tokens},
        "special": {0: tokens},
        "phrases": {0: phrases, 1: tokens},
    }
    output_names = list(wrapper(**example_inputs))
    if isinstance(encoder, WordEncoder):
        encoder.set_submodule("context", NativeGRU(encoder.context))
    try:
        with override_log_level("torch.onnx", logging.ERROR), override_log_level("onnxscript", logging.ERROR):
            program = torch.onnx.export(
                wrapper,
                kwargs=example_inputs,
                dynamic_shapes=dynamic_shapes,
                output_names=output_names,
                opset_version=OPSET_VERSION,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        operator = re.search(r"(aten|prims|torchvision)(\.|::)\w+", str(error))
        cause = f"the operator {operator[0]}" if operator else summarize_exception(error.__cause__ or error)
        raise ZooError(f"ONNX cannot express this model, because of {cause}.") from error
    assert program is not None
    input_shapes = {value.name: value.shape or () for value in program.model.graph.inputs}
    if any(isinstance(dimension, int) for dimension in input_shapes["phrases"]):
        raise ZooError("A component calls len() or int() on the token or phrase count, which makes it static in ONNX.")
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props.update(tokenizer=encoder.tokenizer.to_str(), canvas=json.dumps(vars(model.canvas)))
    with atomic_write(path) as file:
        file.write(program.model_proto.SerializeToString())


def _check_exportable(model: GroundingModel) -> None:
    for module in (model.head, *model.stages):
        if module.beyond_onnx:
            raise ZooError(f"ONNX cannot express {type(module).__name__}: it {module.beyond_onnx}.")
    for name, component in get_components(model).items():
        if component.needs_original_image:
            raise ZooError(
                f"ONNX cannot express model.{name}: it needs the original image, which is not an input of the graph."
            )
    if not isinstance(model.prompt_encoder, TextEncoder):
        name = type(model.prompt_encoder).__name__
        raise ZooError(f"ONNX cannot express {name}: it reads tensor values on the host (aten::_local_scalar_dense).")
