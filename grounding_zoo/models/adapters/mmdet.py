"""Utilities for building mmdet's backbones, necks and heads."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from mmengine.logging import MMLogger
from mmengine.registry import DefaultScope
from torch import Tensor, nn

from grounding_zoo.errors import ZooError, make_unknown_name_error, summarize_exception
from grounding_zoo.models.features import Level
from grounding_zoo.registry import LAYERS, register_layers, validate_arguments
from grounding_zoo.utils.runtime import override_log_level


def build_conv_layer(conv_cfg: Any, *args: Any, **kwargs: Any) -> nn.Module:
    """Build the convolution that an mmcv-style ``conv_cfg`` specifies."""
    register_layers()
    name = conv_cfg.get("type")
    conv_types = [
        key for key, layer in LAYERS.module_dict.items() if isinstance(layer, type) and issubclass(layer, nn.Conv2d)
    ]
    if name not in conv_types:
        raise make_unknown_name_error("conv type", name, conv_types)
    options = {key: value for key, value in conv_cfg.items() if key != "type"}
    try:
        return LAYERS.module_dict[name](*args, **kwargs, **options)
    except TypeError as error:
        raise ZooError(f"The conv_cfg {conv_cfg} is invalid: {summarize_exception(error)}") from None


def get_mmdet_class(kind: str, name: str) -> type:
    """Return a class of ``mmdet.models.backbones`` or ``.necks``. The import takes seconds, so it is deferred."""
    register_layers()
    package = import_module(f"mmdet.models.{kind}s")
    choices = [name for name in package.__all__ if isinstance(getattr(package, name), type)]
    if name not in choices:
        raise make_unknown_name_error(f"{kind} type", f"mmdet.{name}", (f"mmdet.{choice}" for choice in choices))
    return getattr(package, name)


@contextmanager
def wrap_mmdet_errors(name: str) -> Iterator[None]:
    """Convert mmdet's errors, often bare assertions, to ``ZooError``, and hide its log line for each weight."""
    logger = MMLogger.get_current_instance()
    handlers = logger.handlers
    # init_weights writes to file handlers regardless of the level, which would fill the latest run's log file.
    logger.handlers = [handler for handler in handlers if not isinstance(handler, logging.FileHandler)]
    try:
        with override_log_level(logger, logging.ERROR), DefaultScope.overwrite_default_scope("mmdet"):
            yield
    except (AssertionError, IndexError, KeyError, OSError, RuntimeError, TypeError) as error:
        raise ZooError(f"mmdet.{name} failed with these arguments and inputs: {summarize_exception(error)}") from error
    finally:
        logger.handlers = handlers


def build_mmdet(component: type, arguments: Mapping[str, Any]) -> nn.Module:
    """Build and initialize ``component`` as mmdet's Runner would. ``arguments`` that name a checkpoint are rejected."""
    if _references_checkpoint(arguments):
        raise ZooError(
            f"mmdet.{component.__name__} takes no pretrained weights in these arguments. "
            "Only a backbone does, as init_cfg=dict(type='Pretrained', checkpoint=...)."
        )
    arguments = validate_arguments(component, arguments, f"mmdet.{component.__name__}")
    with wrap_mmdet_errors(component.__name__):
        module = component(**arguments)
        module.init_weights()
    return module


def _references_checkpoint(value: Any) -> bool:
    if isinstance(value, Mapping):
        if value.get("pretrained") or "checkpoint" in value or "Pretrained" in str(value.get("type")):
            return True
        value = list(value.values())
    return isinstance(value, list | tuple) and any(map(_references_checkpoint, value))


def probe_levels(module: nn.Module, inputs: Tensor | Sequence[Tensor], image_size: int) -> list[Level]:
    """Run ``module`` to find the channels and stride of each output, which mmdet's modules do not declare.

    Args:
        module: A backbone or a neck. It is left in training mode.
        inputs: A dummy (1, 3, S, S) image, or the feature maps of one.
        image_size: The image's side S, in pixels.
    """
    module.eval()
    with torch.no_grad(), wrap_mmdet_errors(type(module).__name__):
        features = module(inputs)
    module.train()
    return [Level(feature.shape[1], round(image_size / feature.shape[-1])) for feature in features]
