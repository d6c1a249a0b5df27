"""Folds each frozen batch norm, which is a scale and a shift, into the preceding convolution."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from grounding_zoo.models.optimization.conv import FastConv2d, replace_convs
from grounding_zoo.models.optimization.replacement import create_replacement, replace_modules
from grounding_zoo.structures.sample import Size
from grounding_zoo.utils.runtime import disable_tf32

# The largest error that fusion may cause, relative to the largest magnitude in the feature map.
FUSION_TOLERANCE = 1e-3


class FoldedNorm(nn.BatchNorm2d):
    """An identity that keeps the tensors of a folded batch norm in the ``state_dict``."""

    def forward(self, features: Tensor) -> Tensor:
        return features

    @torch.no_grad()
    def remove_scale(self) -> None:
        """Store only the shift, so that the ``state_dict`` stays correct after ``FastConv2d.freeze_weights``."""
        _, shift = _compute_scale_and_shift(self)
        self.weight = nn.Parameter(torch.ones_like(shift), requires_grad=False)
        self.bias = nn.Parameter(shift, requires_grad=False)
        self.running_mean = torch.zeros_like(shift)
        self.running_var = torch.full_like(shift, 1 - self.eps)


@torch.no_grad()
@disable_tf32()  # its rounding error is as large as the tolerance
def fuse_conv_bn(backbone: nn.Module, probe_size: Size) -> None:
    """Fold each ``nn.BatchNorm2d`` that is frozen in the backbone's current mode and directly follows a convolution.

    The pairs are traced with forward hooks, so this works for any library's backbone. Tracing cannot show whether a
    convolution's output has a second consumer, so the fusion is reverted if it changes the backbone's outputs.

    Args:
        backbone: Maps (B, 3, H, W) images to a sequence of feature maps. It is modified in place.
        probe_size: The (H, W) of the random image to trace with.
    """
    norms = [module for module in backbone.modules() if _is_frozen_norm(module)]
    if not norms:
        return
    training_modes = {name: module.training for name, module in backbone.named_modules()}
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(1, 3, *probe_size, generator=generator).to(next(backbone.parameters()).device)
    norm_by_conv, expected_outputs = _trace_conv_norm_pairs(backbone.eval(), norms, probe)

    for conv, norm in norm_by_conv.items():
        conv.norm_scale, conv.norm_shift = _compute_scale_and_shift(norm)
    replacements: dict[nn.Module, nn.Module] = {
        norm: create_replacement(norm, FoldedNorm) for norm in norm_by_conv.values()
    }
    replace_modules(backbone, replacements.get)

    if not all(map(_is_close, backbone(probe), expected_outputs, strict=True)):
        for conv in norm_by_conv:
            conv.norm_scale = conv.norm_shift = None
        replace_modules(backbone, {folded: norm for norm, folded in replacements.items()}.get)
    for name, module in backbone.named_modules():
        module.training = training_modes[name]


def _is_frozen_norm(module: nn.Module) -> bool:
    is_supported = type(module) is nn.BatchNorm2d and module.affine and module.track_running_stats
    return is_supported and not (module.training or any(parameter.requires_grad for parameter in module.parameters()))


def _compute_scale_and_shift(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= FUSION_TOLERANCE * expected.abs().max())


def _trace_conv_norm_pairs(
    backbone: nn.Module, norms: Sequence[nn.Module], probe: Tensor
) -> tuple[dict[FastConv2d, nn.BatchNorm2d], list[Tensor]]:
    """Return the norm that consumes each convolution's output, and the backbone's outputs."""
    conv_by_output: dict[Tensor, FastConv2d] = {}
    norm_by_conv: dict[FastConv2d, nn.BatchNorm2d] = {}

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, FastConv2d):
            conv_by_output[output] = module
        elif isinstance(module, nn.BatchNorm2d) and inputs[0] in conv_by_output:
            norm_by_conv[conv_by_output[inputs[0]]] = module

    with ExitStack() as hooks:
        for module in (*replace_convs(backbone), *norms):
            hooks.enter_context(module.register_forward_hook(record_call))
        outputs = backbone(probe)
    return norm_by_conv, outputs
