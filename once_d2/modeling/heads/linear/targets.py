"""CenterNet's training targets, and the losses on its heatmaps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert

from once_d2.structures.targets import compute_gaussians

_OVERLAP = 0.7


@dataclass(frozen=True)
class Targets:
    """Each of N objects is known at one cell: the one that holds its center."""

    heatmaps: Tensor  # [B, C, H * W]; 1 at those cells
    images: Tensor  # [N], into B
    classes: Tensor  # [N], into C
    cells: Tensor  # [N], into H * W
    sizes: Tensor  # [N, 2]: width and height in cells
    offsets: Tensor  # [N, 2]: x and y from the cell's corner to the center

    @classmethod
    def encode(
        cls,
        ground_truth: Sequence[Instances],
        num_classes: int,
        grid: tuple[int, int],
        stride: int,
        spread: float = 1.0,
    ) -> Self:
        """Return the targets of a batch of images.

        Args:
            ground_truth: `gt_boxes` in pixels, and `gt_classes`.
            grid: H, W.
            spread: widens the Gaussians.
        """
        height, width = grid
        boxes = torch.cat([each.gt_boxes.tensor for each in ground_truth]) / stride
        classes = torch.cat([each.gt_classes for each in ground_truth])
        images = torch.cat([torch.full_like(each.gt_classes, index) for index, each in enumerate(ground_truth)])
        centers, sizes = box_convert(boxes, "xyxy", "cxcywh").split(2, 1)
        corners = centers.floor().clamp(min=0).minimum(boxes.new_tensor([width - 1, height - 1]))

        sigmas = (2 * (spread * _compute_radius(sizes)).floor() + 1) / 6
        gaussians = compute_gaussians(corners + 0.5, sigmas[:, None], height, width)
        heatmaps = boxes.new_zeros(len(ground_truth) * num_classes, height * width)
        heatmaps.scatter_reduce_(0, (images * num_classes + classes)[:, None].expand_as(gaussians), gaussians, "amax")
        cells = (corners[:, 1] * width + corners[:, 0]).long()
        heatmaps = (
            heatmaps.view(len(ground_truth), num_classes, -1).mT.contiguous().mT
        )  # Channels-last, like the logits.
        return cls(heatmaps, images, classes, cells, sizes, centers - corners)


def _compute_radius(sizes: Tensor) -> Tensor:
    """As CenterNet computes it, in cells: about 0.27 of a square's side."""
    half_perimeter = _OVERLAP * sizes.sum(1)
    return (half_perimeter**2 + 4 * _OVERLAP * (1 - _OVERLAP) * sizes.prod(1)).sqrt() - half_perimeter


def compute_focal_loss(logits: Tensor, heatmaps: Tensor) -> Tensor:
    """Return CenterNet's loss, summed. Negative cells near a center have a lower weight."""
    negative_losses = (1 - heatmaps).square().square() * logits.sigmoid().square() * F.softplus(logits)
    at_centers = logits[heatmaps == 1]
    return negative_losses.sum() + ((-at_centers).sigmoid().square() * F.softplus(-at_centers)).sum()


def compute_l1_loss(logits: Tensor, heatmaps: Tensor) -> Tensor:
    """The loss that the ONCE paper states, summed."""
    return F.l1_loss(logits.sigmoid(), heatmaps, reduction="sum")


HEATMAP_LOSSES = {"focal": compute_focal_loss, "l1": compute_l1_loss}
