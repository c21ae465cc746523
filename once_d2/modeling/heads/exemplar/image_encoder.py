"""The features of an image that all classes share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from once_d2.codes.descriptors import ImageMaps, compute_gradients
from once_d2.codes.moments import compute_mean_and_covariance
from once_d2.utils.precision import disable_autocast

from ..localization.cell_encoder import CellEncoder
from .layers import ResidualBlock, to_channels_last

NECK_DIM = 64
GRADIENT_STRIDE = 4  # In pixels.
_NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (1, 1), (0, 2), (2, 0))  # Rows and columns.
_WHITENING_PENALTY = 2.0  # In units of the mean variance.


@dataclass(frozen=True)
class ImageFeatures:
    maps: ImageMaps
    whitened: Tensor  # [B, L, N, D]
    norms: Tensor  # [B, L, N], of the whitened cells
    colors: Tensor  # [B, 3, N]: each cell's mean RGB
    gradients: Tensor  # [B, h / 4, w / 4]: the mean absolute gradient
    neck: Tensor  # [B, NECK_DIM, H, W]
    cell_features: Tensor  # [B, channels, H, W], from `CellEncoder`
    code_directions: Tensor  # [B, H, W, D]: the last level's whitened cells, at unit length

    def get_directions(self) -> list[Tensor]:
        """Return the `directions` that `CellEncoder` describes."""
        return [*_split_levels(self.maps)[:-1], self.code_directions]


class Whitening(nn.Module):
    """(x - μ)(Σ + λI)^-½ for each level, where μ and Σ are measured on the training images' cells."""

    mean: Tensor  # [L, 1, D]
    matrix: Tensor  # [L, D, D]; stored in fp16, since it is a large fraction of the weights file

    def __init__(self, level_count: int, channel_count: int):
        super().__init__()
        self.register_buffer("mean", torch.zeros(level_count, 1, channel_count))
        self.register_buffer("matrix", channel_count**0.5 * torch.eye(channel_count).repeat(level_count, 1, 1).half())

    @disable_autocast
    def fit(self, batches: Iterable[Tensor]) -> None:
        """Measure μ and Σ on a stream of cells [B, L, N, D]."""
        mean, covariance = compute_mean_and_covariance(batch.transpose(0, 1).flatten(1, 2) for batch in batches)
        variances, axes = torch.linalg.eigh(covariance)
        scales = (variances.clamp(min=0) + _WHITENING_PENALTY * variances.mean(1, keepdim=True)).rsqrt()
        self.mean.copy_(mean)
        self.matrix.copy_(axes * scales[:, None] @ axes.mT)

    @disable_autocast
    def forward(self, cells: Tensor) -> Tensor:
        """[B, L, M, D] to the same shape."""
        batch_size, level_count, _, channel_count = cells.shape
        whitened = (cells - self.mean).transpose(0, 1).flatten(1, 2) @ self.matrix.float()
        return whitened.reshape(level_count, batch_size, -1, channel_count).transpose(0, 1).contiguous()


class ImageEncoder(nn.Module):
    """The neck reads the pixels, each cell's cosine with its neighbors, and a narrow projection of the features."""

    def __init__(self, levels: Sequence[str], channel_count: int, stride: int, dropout: float):
        super().__init__()
        level_count = len(levels)
        self.cell_encoder = CellEncoder(dict.fromkeys(levels, channel_count), 32, dropout)
        self.stride, self.dropout = stride, dropout
        self.whitening = Whitening(level_count, channel_count)
        self.projection = nn.Linear(level_count * channel_count, 48)
        self.stem = nn.Sequential(
            nn.Conv2d(5, 32, stride // 2, stride // 2), nn.ReLU(), nn.Conv2d(32, 48, 4, 2, 1), nn.ReLU()
        )
        self.neck = nn.Sequential(
            nn.Conv2d(48 + 48 + level_count * len(_NEIGHBOR_OFFSETS), 80, 3, padding=1),
            *(ResidualBlock(80, dilation, conditioned=False) for dilation in (1, 2, 1)),
            nn.Conv2d(80, NECK_DIM, 1),
        )

    def forward(self, maps: ImageMaps) -> ImageFeatures:
        """Return the whitened cells, pixel features and neck output of B images."""
        batch_size, grid = maps.cells.shape[0], (maps.height, maps.width)
        whitened, gradients = self.whitening(maps.cells), compute_gradients(maps.pixels)
        semantic = self.projection(F.dropout(whitened.transpose(1, 2).flatten(2), self.dropout, self.training))
        semantic = semantic.transpose(1, 2).reshape(batch_size, -1, *grid)
        if self.training:  # Dropping the whole projection limits how much the head memorizes the training classes.
            semantic = semantic * (torch.rand_like(semantic[:, :1, :1, :1]) > self.dropout)
        stem = self.stem(to_channels_last(torch.cat([4 * maps.pixels - 2, 4 * gradients.sqrt()], 1)))
        inputs = torch.cat([semantic, stem, _compute_affinities(maps).to(stem.dtype)], 1)
        levels, norms = _split_levels(maps), whitened.norm(dim=-1).clamp(min=1e-3)
        code_directions = (whitened[:, -1] / norms[:, -1, :, None]).reshape(levels[-1].shape)
        return ImageFeatures(
            maps=maps,
            whitened=whitened,
            norms=norms,
            colors=F.avg_pool2d(maps.pixels, self.stride).flatten(2),
            gradients=F.avg_pool2d(gradients, GRADIENT_STRIDE).mean(1),
            neck=self.neck(to_channels_last(inputs)),
            cell_features=self.cell_encoder(levels, [*levels[:-1], code_directions]),
            code_directions=code_directions,
        )


def _split_levels(maps: ImageMaps) -> list[Tensor]:
    """The cells [B, H, W, D] of each level."""
    return [cells.reshape(-1, maps.height, maps.width, cells.shape[2]) for cells in maps.cells.unbind(1)]


def _compute_affinities(maps: ImageMaps) -> Tensor:
    """[B, 5 L, H, W]: from each cell's cosine with its neighbors. 0 where the neighbor is outside the image."""
    batch_size, level_count, _, channel_count = maps.centered.shape
    cells = maps.centered.reshape(batch_size, level_count, maps.height, maps.width, channel_count)
    affinities = []
    for rows, columns in _NEIGHBOR_OFFSETS:
        cosines = (cells[:, :, rows:, columns:] * cells[:, :, : -rows or None, : -columns or None]).sum(-1)
        # The extra padding keeps the crop in an exported graph, which needs it for a map narrower than the offset.
        affinities.append(F.pad(3 * cosines - 1.5, (0, columns + 1, 0, rows + 1))[:, :, : maps.height, : maps.width])
    return torch.cat(affinities, 1)
