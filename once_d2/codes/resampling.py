"""Separable area resampling of boxes, as matrix products. Boxes are x0, y0, x1, y1 in elements of the map."""

import torch
from torch import Tensor


def compute_interval_weights(centers: Tensor, widths: Tensor, length: int) -> Tensor:
    """Weights [..., length] that average each interval [...]; all 0 for an interval outside the axis.

    The minimum width is one element, which makes this linear interpolation for narrower intervals.
    """
    half, centers = widths.clamp(min=1)[..., None] / 2, centers[..., None]
    edges = torch.arange(length, device=centers.device).float()
    overlaps = (torch.minimum(centers + half, edges + 1) - torch.maximum(centers - half, edges)).clamp(min=0)
    return overlaps / overlaps.sum(-1, keepdim=True).clamp(min=1e-3)


def compute_bin_weights(boxes: Tensor, bin_count: int, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Row weights [..., bin_count, height] and column weights [..., bin_count, width] of boxes [..., 4]."""
    steps = (boxes[..., 2:, None] - boxes[..., :2, None]) / bin_count
    centers = boxes[..., :2, None] + steps * (torch.arange(bin_count, device=boxes.device) + 0.5)
    return (
        compute_interval_weights(centers[..., 1, :], steps[..., 1, :], height),
        compute_interval_weights(centers[..., 0, :], steps[..., 0, :], width),
    )


def scale_boxes(boxes: Tensor, factor: float) -> Tensor:
    """Enlarge boxes [..., 4] about their centers."""
    margins = (boxes[..., 2:] - boxes[..., :2]) * (factor - 1) / 2
    return boxes + torch.cat([-margins, margins], -1)


def compute_log_sizes(boxes: Tensor) -> Tensor:
    """The log width and height [..., 2] of boxes [..., 4]."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0.1).log()
