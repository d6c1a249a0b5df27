"""Kronecker convolution (Wu et al., TKCN, arXiv 1812.04945), factored exactly into pooling and a convolution."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from grounding_zoo.errors import ZooError
from grounding_zoo.registry import LAYERS


@LAYERS.register_module()
class KroneckerConv2d(nn.Conv2d):
    """A convolution whose taps are r1 apart and each pool an r2 x r2 window. It has the parameters of ``nn.Conv2d``.

    The kernel is kron(W, F), where F is r1 x r1 with an r2 x r2 block of ones. That equals sum pooling followed by a
    dilated convolution, if the input is padded before pooling. mmcv builds it from
    ``conv_cfg=dict(type="KroneckerConv2d", r1=4, r2=3)``.

    Args:
        kernel_size, stride, groups, bias: As in ``nn.Conv2d``.
        padding: Measured in taps, so that the layer can replace a regular convolution. By default "same".
        dilation: A further factor on the distance between taps.
        r1: The inter-dilating factor, which is the distance between taps.
        r2: The intra-sharing factor, which is the window size. It must be from 1 to ``r1``.
        centered: Center each window on its tap. False puts its corner there, as TKCN does, which shifts the features.
        average: Average each window. False sums it.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = None,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        r1: int = 4,
        r2: int = 3,
        centered: bool = True,
        average: bool = True,
    ) -> None:
        if not (isinstance(r1, int) and isinstance(r2, int) and 1 <= r2 <= r1):
            raise ZooError(f"KroneckerConv2d needs integers with 1 <= r2 <= r1, not r1={r1!r} and r2={r2!r}.")
        is_same_padding = padding in (None, "same")
        super().__init__(
            in_channels, out_channels, kernel_size, stride, 0 if is_same_padding else padding, dilation, groups, bias
        )
        same_padding = tuple(rate * (size // 2) for rate, size in zip(self.dilation, self.kernel_size, strict=True))
        self.padding: Any = same_padding if is_same_padding else self.padding
        self.r1, self.r2 = r1, r2
        self.average = average
        self.shift = (r2 - 1) // 2 if centered else 0

    def forward(self, maps: Tensor) -> Tensor:
        """Pool the windows and apply the dilated convolution.

        Args:
            maps: (B, in_channels, H, W) features.

        Returns:
            (B, out_channels, h, w) features. With "same" padding, an odd kernel and stride 1, (h, w) is (H, W).
        """
        pad_y, pad_x = (self.r1 * padding for padding in self.padding)
        before, after = self.shift, self.r2 - 1 - self.shift
        padded = F.pad(maps, (pad_x + before, pad_x + after, pad_y + before, pad_y + after))
        pooled = F.avg_pool2d(padded, self.r2, 1, divisor_override=None if self.average else 1)
        effective_dilation = [self.r1 * rate for rate in self.dilation]
        return F.conv2d(pooled, self.weight, self.bias, self.stride, 0, effective_dilation, self.groups)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, r1={self.r1}, r2={self.r2}"
