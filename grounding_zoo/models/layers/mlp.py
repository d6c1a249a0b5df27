"""Feed-forward layers."""

from itertools import pairwise

from torch import Tensor, nn

from grounding_zoo.models.precision import Fp32Linear


class FeedForward(nn.Module):
    """LN(x + Linear(ReLU(Linear(x))))."""

    def __init__(
        self, channels: int, hidden_channels: int, dropout: float = 0.0, hidden_dropout: float = 0.0, bias: bool = True
    ) -> None:
        super().__init__()
        self.hidden_dropout = nn.Dropout(hidden_dropout)
        self.expand = nn.Linear(channels, hidden_channels, bias)
        self.contract = nn.Linear(hidden_channels, channels, bias)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.dropout(self.contract(self.hidden_dropout(self.expand(x).relu_()))))


def build_mlp(*channels: int) -> nn.Sequential:
    """Build an MLP with ReLU activations. It runs in fp32, because it regresses box coordinates."""
    layers = [layer for sizes in pairwise(channels) for layer in (Fp32Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def build_xavier_linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
