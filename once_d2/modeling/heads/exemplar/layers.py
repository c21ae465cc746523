"""Layers that the head's networks share."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

EMBEDDING_DIM = 96  # Of the vector that conditions a network on the class.


def build_mlp(*dims: int) -> nn.Sequential:
    layers = [layer for in_dim, out_dim in pairwise(dims) for layer in (nn.Linear(in_dim, out_dim), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def to_channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


class ResidualBlock(nn.Module):
    """A 3x3 and a 1x1 convolution. If `conditioned`, an embedding scales and shifts the channels between (FiLM)."""

    def __init__(self, channels: int, dilation: int = 1, *, conditioned: bool = True):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation)
        self.film = nn.Linear(EMBEDDING_DIM, 2 * channels) if conditioned else None
        self.projection = nn.Conv2d(channels, channels, 1)
        nn.init.zeros_(self.projection.weight)

    def forward(self, maps: Tensor, embeddings: Tensor | None = None) -> Tensor:
        """Maps [P, channels, H, W] and embeddings [P, EMBEDDING_DIM] to maps of the same shape."""
        hidden = self.conv(maps)
        if self.film is not None:
            scale, shift = self.film(embeddings)[..., None, None].chunk(2, 1)
            hidden = hidden * (1 + scale.tanh()) + shift
        return maps + self.projection(F.relu_(hidden))
