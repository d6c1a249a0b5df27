"""Lists a model's components with their output shapes and parameter counts, without a forward pass."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from grounding_zoo.configuration.schema import ModelConfig
from grounding_zoo.models.features import Level
from grounding_zoo.models.model import GroundingModel


class ComponentSummary(NamedTuple):
    stage: str
    type: str
    output: list[str]
    parameters: int
    trained: int


def summarize_model(model: GroundingModel, config: ModelConfig) -> list[ComponentSummary]:
    """Return one summary for each component, in the order of the forward pass."""
    backbone_shapes = _format_shapes(model, {**model.levels.levels, **model.levels.taps})
    if model.head.reads_regions:
        backbone_shapes = ["object proposals"]
    summaries = [_summarize_component("backbone", config.backbone, model.backbone, backbone_shapes)]
    if config.prompt_encoder:
        shapes = [f"tokens x {model.prompt_encoder.channels}"]
        summaries.append(_summarize_component("prompt_encoder", config.prompt_encoder, model.prompt_encoder, shapes))
    stage_configs = [("fusion", config.fusion)] if config.fusion else []
    stage_configs += [("neck", entry) for entry in config.neck]
    for (name, entry), stage in zip(stage_configs, model.stages, strict=True):
        summaries.append(_summarize_component(name, entry, stage, _format_shapes(model, stage.outputs.levels)))

    output = "boxes and masks" if model.predicts_masks else "boxes"
    if categories := model.head.targets.categories:
        output = f"segments of {len(categories)} classes"
        if config.classes is None:
            output += " (placeholders for the dataset's)"
    summaries.append(_summarize_component("head", config.head, model.head, [output]))
    if config.refiner and model.refiner:
        summaries.append(_summarize_component("refiner", config.refiner, model.refiner, [output]))
    return summaries


def _format_shapes(model: GroundingModel, levels: Mapping[str, Level]) -> list[str]:
    height, width = model.canvas.bounds
    return [
        f"{name}: {level.channels} x {math.ceil(height / level.stride)} x {math.ceil(width / level.stride)}"
        for name, level in levels.items()
    ]


def _summarize_component(
    stage: str, entry: Mapping[str, Any], module: nn.Module, output: list[str]
) -> ComponentSummary:
    return ComponentSummary(
        stage=stage,
        type=f"{entry['type']} ({entry['model_name']})" if "model_name" in entry else entry["type"],
        output=output,
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        trained=sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad),
    )
