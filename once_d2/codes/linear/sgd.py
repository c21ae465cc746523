"""Classifier and box regressors by gradient descent from the prior."""

from torch import Tensor

from ..descent import fit_classifier, run_sgd, sample_gaussian
from ..moments import Moments
from ..source import CODE_SOURCE_REGISTRY
from .fit import LinearFit

_STEPS = 200
_CLASS_LEARNING_RATE, _BOX_LEARNING_RATE = 0.05, 0.01


@CODE_SOURCE_REGISTRY.register()
class LinearSgd(LinearFit):
    """Weighted cross-entropy and L1. Class files store only moments, so the cells are sampled from those."""

    name = "sgd"

    def fit_class_filter(self, positives: Moments, negatives: Moments, prior: Tensor) -> Tensor:
        weight = self.negative_weight
        return fit_classifier(
            prior, positives, negatives, negative_weight=weight, steps=_STEPS, learning_rate=_CLASS_LEARNING_RATE
        )

    def fit_box_filters(self, pairs: Moments, variance: Tensor, prior: Tensor) -> Tensor:
        def compute_loss(filters: Tensor, batch: Tensor) -> Tensor:
            features, targets = batch.tensor_split([-len(filters)], 1)
            return (features @ filters[:, :-1].T + filters[:, -1] - targets).abs().sum(1).mean()

        squared_norm = pairs.mean[: -len(prior)].square().sum() + variance * (prior.shape[1] - 1)
        return run_sgd(
            prior, sample_gaussian(pairs)[:, 0], compute_loss, _STEPS, _BOX_LEARNING_RATE / squared_norm.item()
        )
