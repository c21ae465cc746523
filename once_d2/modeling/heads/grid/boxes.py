"""Encoding of a box as four values from 0 to 1, relative to a cell."""

import torch
from torch import Tensor
from torchvision.ops import box_convert

MAX_SHIFT = 4.0  # Cells from a cell's center to its box's.
MAX_SIDE = 40.0  # Cells. The article divides by the image's side, which a convolution cannot know if that varies.
_LOGIT_EPSILON = 0.005  # Keeps the inverse sigmoid finite.


def encode(boxes: Tensor, points: Tensor) -> Tensor:
    """Encode boxes [..., 4] relative to points [..., 2], as the center's x and y, the width and the height [..., 4]."""
    centers, sides = box_convert(boxes, "xyxy", "cxcywh").split(2, -1)
    return torch.cat([((centers - points) / MAX_SHIFT + 1) / 2, sides / MAX_SIDE], -1)


def encode_logits(boxes: Tensor, points: Tensor) -> Tensor:
    """Return the inverse sigmoid of `encode`: the box filters' targets."""
    return encode(boxes, points).logit(_LOGIT_EPSILON)


def decode(values: Tensor, points: Tensor) -> Tensor:
    """Invert `encode`: values [..., 4] and points [..., 2] to boxes [..., 4]."""
    centers, sides = points + (2 * values[..., :2] - 1) * MAX_SHIFT, values[..., 2:] * MAX_SIDE
    return box_convert(torch.cat([centers, sides], -1), "cxcywh", "xyxy")


def compute_relative_errors(values: Tensor, targets: Tensor) -> Tensor:
    """The L1 distance [...] between encoded boxes [..., 4], with each term in sizes of the target box."""
    in_cells = (values - targets).abs() * values.new_tensor([2 * MAX_SHIFT] * 2 + [MAX_SIDE / 2] * 2)
    return (in_cells / (targets[..., 2:] * MAX_SIDE).clamp(min=2).tile(2)).sum(-1)
