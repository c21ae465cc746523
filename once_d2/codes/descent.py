"""Fitting affine filters by stochastic gradient descent, on cells drawn from Moments."""

from collections.abc import Callable
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn import functional as F

from .moments import Moments

_SAMPLE_COUNT = 2048
_BATCH_SIZE = 128


@torch.enable_grad()
def run_sgd(
    initial: Tensor, samples: Tensor, compute_loss: Callable[[Tensor, Tensor], Tensor], steps: int, learning_rate: float
) -> Tensor:
    """Minimize `compute_loss(filters, batch)` from the filters `initial`, cycling through batches of `samples`."""
    filters, batches = initial.detach().float().clone().requires_grad_(), samples.split(_BATCH_SIZE)
    optimizer = torch.optim.SGD([filters], learning_rate, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for batch in islice(cycle(batches), steps):
        optimizer.zero_grad()
        compute_loss(filters, batch).backward(inputs=[filters])
        optimizer.step()
        scheduler.step()
    return filters.detach()


def sample_gaussian(*parts: Moments) -> Tensor:
    """Return deterministic samples [_SAMPLE_COUNT, len(parts), D] of the Gaussian with each part's moments."""
    generator = torch.Generator().manual_seed(0)
    return torch.stack([part.sample_gaussian(_SAMPLE_COUNT, generator) for part in parts], 1)


def fit_classifier(
    initial: Tensor, positives: Moments, negatives: Moments, *, negative_weight: float, steps: int, learning_rate: float
) -> Tensor:
    """Fit a filter [D + 1] by weighted cross-entropy. `learning_rate` is for cells whose variances sum to 1."""

    def compute_loss(code: Tensor, pairs: Tensor) -> Tensor:
        positive_logits, negative_logits = (pairs @ code[:-1] + code[-1]).T
        return (F.softplus(-positive_logits) + negative_weight * F.softplus(negative_logits)).mean()

    # The cells are standardized, so that one learning rate suits every feature map.
    center, scale = negatives.mean.float(), negatives.factor.float().norm()
    initial = initial.float()
    initial = torch.cat([initial[:-1] * scale, (initial[-1] + initial[:-1] @ center)[None]])
    code = run_sgd(
        initial, (sample_gaussian(positives, negatives) - center) / scale, compute_loss, steps, learning_rate
    )
    weights = code[:-1] / scale
    return torch.cat([weights, (code[-1] - weights @ center)[None]])
