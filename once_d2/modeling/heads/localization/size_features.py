"""Features of a class's scalar size prior, which separate a row of objects from one long object.

A *scalar size prior* is fp32 [2]: the expected log size in cells, and a confidence from 0 to 1. Each feature is
proportional to the confidence, so an unknown size has no effect.
"""

import math

import torch
from torch import Tensor

from once_d2.structures.box_ops import compute_object_sizes

SCALE_FEATURE_DIM, WINDOW_FEATURE_DIM, RESIDUAL_FEATURE_DIM = 6, 2, 5

_GAIN = 5.0  # Their weights start from zero in a short run, and would otherwise stay too small to matter.
_SCALE_STEP = math.log(2)  # The scales are 1, 2, 4, ... cells.
_WINDOWS = (0.25, 0.5)  # Standard deviations, in object sizes.
PRIOR_VARIANCE = 0.35**2  # Of log sizes within a class. It counts as one more example.
_HALF_CONFIDENCE_VARIANCE = 0.3**2


def compute_scale_features(priors: Tensor) -> Tensor:
    """Encode priors [..., 2] as soft one-hot vectors over the scales, [..., SCALE_FEATURE_DIM]."""
    position = (priors[..., :1] / _SCALE_STEP).clamp(0, SCALE_FEATURE_DIM - 1)
    return (1 - (position - torch.arange(SCALE_FEATURE_DIM, device=priors.device)).abs()).clamp(
        min=0
    ) * _get_prior_weights(priors)


def compute_window_features(maps: Tensor, priors: Tensor) -> Tensor:
    """Return the means [B, C, 2, H, W] of maps [B, C, H, W] in windows of about the size in priors [B, C, 2]."""
    sigmas = (priors[..., :1].exp() * priors.new_tensor(_WINDOWS)).clamp(min=0.1)[..., None, None]

    def make_window_weights(size: int, dim: int) -> Tensor:
        positions = torch.arange(size, device=maps.device)
        return (-0.5 * ((positions[:, None] - positions) / sigmas).square()).clamp(min=-30).softmax(dim)

    weighted = (maps * _get_prior_weights(priors)[..., None])[:, :, None]
    return make_window_weights(maps.shape[2], -1) @ weighted @ make_window_weights(maps.shape[3], -2)


def compute_size_residuals(boxes: Tensor, priors: Tensor) -> Tensor:
    """Return how the sizes of boxes [N, 4] differ from their priors [N, 2], as [N, RESIDUAL_FEATURE_DIM]."""
    expected = priors[:, :1]
    side_residuals = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0.1).log() - expected
    residuals = 3 * (compute_object_sizes(boxes).clamp(min=0.1).log()[:, None] - expected)
    features = [side_residuals.tanh(), residuals.tanh(), 1 / (1 + residuals.square()), torch.ones_like(residuals)]
    return torch.cat(features, 1) * _get_prior_weights(priors)


def _get_prior_weights(priors: Tensor) -> Tensor:
    return _GAIN * priors[..., 1:]


def convert_size_priors(priors: Tensor) -> Tensor:
    """Size priors [C, 8] (`codes.sizes`) to scalar ones [C, 2]."""
    expected, deviations, inverse_counts, shifts = priors[:, 2], priors[:, 5], priors[:, 6], priors[:, 7]
    variances = (deviations.square() + PRIOR_VARIANCE * inverse_counts) * (1 + inverse_counts)
    return torch.stack([expected, compute_size_confidence(variances + shifts.square()) * (inverse_counts > 0)], 1)


def compute_size_confidence(variances: Tensor) -> Tensor:
    """Map variances of log size to confidences from 0 to 1."""
    return _HALF_CONFIDENCE_VARIANCE / (_HALF_CONFIDENCE_VARIANCE + variances)
