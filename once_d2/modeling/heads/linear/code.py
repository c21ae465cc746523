"""Linear codes: the paper's three filters, and how any linear head applies its first one."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from once_d2.codes.filters import LinearFilters

NUM_FILTERS = 3
SIZE_UNIT = 8.0  # Cells for each unit of a size filter's response, so that all three filters have like weights.

_INITIAL_LOGIT = -5.0
_BOX_LR_MULTIPLIER = 0.2
_MAX_DISTANCE = 8.0
_CLASS_BATCH_SIZE = 20


def make_center_filters(channels: int) -> LinearFilters:
    """For the center's logit, the width and the height. All read every channel."""
    initial_code = torch.zeros(NUM_FILTERS, channels + 1)
    initial_code[:, -1] = torch.tensor([_INITIAL_LOGIT, 1, 1])
    return LinearFilters(
        slice(channels),
        slice(channels),
        _compute_size_targets,
        _MAX_DISTANCE,
        initial_code,
        torch.ones_like(initial_code),
    )


def _compute_size_targets(boxes: Tensor, points: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]) / SIZE_UNIT


def scale_residuals(differences: Tensor) -> Tensor:
    """Scale the differences [..., F, D + 1] from the shared code, which lowers the box filters' learning rate."""
    return differences * differences.new_tensor([1] + [_BOX_LR_MULTIPLIER] * (differences.shape[-2] - 1))[:, None]


def compute_center_logits(cells: Tensor, codes: Tensor, channels: slice) -> Tensor:
    """Cells [B, H * W, D] and codes [B, C, F, D + 1] to [B, C, H * W], channels-last in memory."""
    return torch.baddbmm(codes[:, None, :, 0, -1], cells[..., channels], codes[:, :, 0, channels].mT).mT


def apply_in_fixed_batches(apply: Callable[[Tensor], Tensor], codes: Tensor) -> Tensor:
    """Map `apply` over codes [C, F, D + 1] in batches of one size, so that rounding does not depend on C."""
    groups = codes.split(_CLASS_BATCH_SIZE)
    return torch.cat([apply(F.pad(g, (0, 0, 0, 0, 0, _CLASS_BATCH_SIZE - len(g))))[: len(g)] for g in groups])
