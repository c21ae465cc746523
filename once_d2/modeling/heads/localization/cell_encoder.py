"""The class-agnostic input of the localization networks."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class CellEncoder(nn.Module):
    """Each cell's distance from its four neighbors at every level, and a narrow projection of its features."""

    def __init__(self, level_channels: Mapping[str, int], projection_dim: int, dropout: float):
        super().__init__()
        self.projections = nn.ModuleDict(
            {name: nn.Conv2d(channels, projection_dim, 1, bias=False) for name, channels in level_channels.items()}
        )
        self.norm = nn.BatchNorm2d(projection_dim)
        self.dropout = nn.Dropout2d(dropout)
        self.channels = projection_dim + 4 * len(level_channels)

    def forward(self, levels: Sequence[Tensor], directions: Sequence[Tensor]) -> Tensor:
        """Return [B, channels, H, W].

        Args:
            levels: unit cells [B, H, W, D] for each backbone output.
            directions: the same, with the code's level whitened and then at unit length.
        """
        layers = zip(self.projections.values(), levels, strict=True)
        projected = torch.stack([layer(cells.permute(0, 3, 1, 2)) for layer, cells in layers]).sum(0)
        # An image's mean mostly says which domain it is from, and users' domains are not the training set's.
        projected = self.dropout(self.norm(projected - projected.mean((2, 3), keepdim=True)))
        maps = torch.cat([projected, *map(_compute_neighbor_contrasts, directions)], 1)
        return maps.contiguous(memory_format=torch.channels_last)


def _compute_neighbor_contrasts(cells: Tensor) -> Tensor:
    """Unit cells [B, H, W, D] to their distances [B, 4, H, W] from the cell left, right, above and below."""
    horizontal = (cells[:, :, 1:] - cells[:, :, :-1]).norm(dim=-1)
    vertical = (cells[:, 1:] - cells[:, :-1]).norm(dim=-1)
    sides = [
        F.pad(horizontal, (1, 0)),
        F.pad(horizontal, (0, 1)),
        F.pad(vertical, (0, 0, 1, 0)),
        F.pad(vertical, (0, 0, 0, 1)),
    ]
    return 4 * torch.stack(sides, 1) - 2
