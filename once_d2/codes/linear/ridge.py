"""Classifier and box regressors in closed form."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..moments import Moments
from ..source import CODE_SOURCE_REGISTRY
from .fit import LinearFit

POSITIVE_LOGIT, NEGATIVE_LOGIT = 3.0, -6.0  # The inverse sigmoids of the labels 0.95 and 0.0025.


@CODE_SOURCE_REGISTRY.register()
class LinearRidge(LinearFit):
    """Least squares on inverse-sigmoid targets, with a penalty on the distance from the prior's weights."""

    name = "ridge"

    def fit_class_filter(self, positives: Moments, negatives: Moments, prior: Tensor) -> Tensor:
        weight = self.negative_weight
        gram = _compute_gram(positives) + weight * _compute_gram(negatives)
        targets = POSITIVE_LOGIT * _append_one(positives.mean) + weight * NEGATIVE_LOGIT * _append_one(negatives.mean)
        penalty = weight * self.class_penalty * negatives.factor.square().sum(0).mean()
        return _solve_normal_equations(gram, targets[None], penalty, prior[None])[0]

    def fit_box_filters(self, pairs: Moments, variance: Tensor, prior: Tensor) -> Tensor:
        features = len(pairs.mean) - len(prior)
        gram = _compute_gram(pairs)
        inputs = [*range(features), -1]
        return _solve_normal_equations(
            gram[inputs][:, inputs], gram[features:-1, inputs], self.box_penalty * variance, prior
        )


def _append_one(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 1), value=1)


def _compute_gram(moments: Moments) -> Tensor:
    """The mean of x xᵀ [D + 1, D + 1], where x is a cell followed by a 1."""
    rows = torch.cat([F.pad(moments.factor, (0, 1)), _append_one(moments.mean)[None]])
    return rows.T @ rows


def _solve_normal_equations(gram: Tensor, targets: Tensor, penalty: Tensor, prior: Tensor) -> Tensor:
    """The normal equations, for filters [F, D + 1]. The bias is free."""
    penalties = F.pad(penalty.expand(len(gram) - 1), (0, 1))
    return torch.linalg.solve(gram + penalties.diag(), (targets + penalties * prior).T).T
