"""Image normalization."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """Normalizes pixels, and fills the padding with the mean pixel.

    Args:
        mean: The channel means from 0 to 255, in the model's channel order.
        std: The channel standard deviations, likewise.
        bgr: Whether the model's channel order is BGR.
        black_padding: Leave the padding black outside training.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], bgr: bool, black_padding: bool = False) -> None:
        super().__init__()
        self.bgr = bgr
        self.black_padding = black_padding
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32))

    def forward(self, pixels: Tensor, padding: Tensor) -> Tensor:
        """Normalize a batch.

        Args:
            pixels: (B, H, W, 3) RGB from 0 to 255.
            padding: (B, H, W), true at the padding.

        Returns:
            (B, 3, H, W) fp32 images in channels-last memory format.
        """
        # Broadcasting over complete rows is vectorized, unlike broadcasting over the three channels.
        width = pixels.shape[2]
        rows = (pixels.flip(-1) if self.bgr else pixels).flatten(2)
        images = (rows - self.mean.repeat(width)).div_(self.std.repeat(width)).view(pixels.shape)
        if self.training or not self.black_padding:
            images.masked_fill_(padding[..., None], 0)
        return images.permute(0, 3, 1, 2)
