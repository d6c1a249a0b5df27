"""A fallback for ``mmcv._ext``, without which mmdet cannot be imported.

NMS and RoIAlign run on ``torchvision.ops``. Any other operator raises an error when it is called.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from grounding_zoo.errors import ZooError

if TYPE_CHECKING:
    from torch import Tensor

EXTENSION_NAME = "mmcv._ext"


class _FallbackExtension(ModuleType):
    """The methods have the signatures with which ``mmcv.ops`` calls its extension."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_missing_operator(*args: Any, **kwargs: Any) -> NoReturn:
            raise ZooError(
                f"mmcv's compiled operator '{name}' is not installed, and Grounding Zoo has no fallback "
                "for it. Choose a component that does not use it, or install mmcv 2.1 instead of mmcv-lite."
            )

        return raise_missing_operator

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        from torchvision.ops import nms

        return nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)

    @staticmethod
    def roi_align_forward(features: Tensor, rois: Tensor, output: Tensor, *_argmax: Tensor, **options: Any) -> None:
        from torchvision.ops import roi_align

        scale, height, width, sampling_ratio, aligned = _parse_roi_align_options(**options)
        output.copy_(roi_align(features, rois, (height, width), scale, sampling_ratio, aligned))

    @staticmethod
    def roi_align_backward(
        grad_output: Tensor, rois: Tensor, _argmax_y: Tensor, _argmax_x: Tensor, grad_input: Tensor, **options: Any
    ) -> None:
        import torch

        scale, height, width, sampling_ratio, aligned = _parse_roi_align_options(**options)
        backward = torch.ops.torchvision._roi_align_backward
        grad_input.copy_(backward(grad_output, rois, scale, height, width, *grad_input.shape, sampling_ratio, aligned))


def _parse_roi_align_options(
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> tuple[float, int, int, int, bool]:
    if pool_mode != 1:
        raise ZooError("Without mmcv's compiled operators, RoIAlign supports only pool_mode='avg'.")
    return spatial_scale, aligned_height, aligned_width, sampling_ratio, aligned


def register_fallback_operators() -> None:
    """Register the fallback module, unless mmcv has its compiled extension."""
    mmcv = find_spec("mmcv")
    if mmcv is None or PathFinder.find_spec(EXTENSION_NAME, mmcv.submodule_search_locations):
        return
    operators = _FallbackExtension(EXTENSION_NAME)
    operators.__spec__ = ModuleSpec(EXTENSION_NAME, loader=None)
    sys.modules.setdefault(EXTENSION_NAME, operators)
