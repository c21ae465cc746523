"""Response codes by gradient descent, for comparison with ridge."""

import torch
from torch import Tensor

from .context import add_negatives_to_background
from .descent import fit_classifier
from .moments import ClassStatistics, Moments
from .prototype import calibrate_filters, compute_object_mean
from .ridge import Ridge
from .source import CODE_SOURCE_REGISTRY
from .space import FeatureStatistics

_STEPS = (30, 200)  # Early stopping regularizes as a large penalty does in ridge.
_LEARNING_RATE = 1.0


@CODE_SOURCE_REGISTRY.register()
class Sgd(Ridge):
    """Uses ridge's statistics. The examples are assumed to have the background's covariance."""

    def solve(self, statistics: ClassStatistics, space: FeatureStatistics) -> Tensor:
        negatives = space.get_background()
        if weighted_context := self.weigh_context(statistics, space):
            negatives = negatives.mix_with(*weighted_context)
        negatives = add_negatives_to_background(negatives, statistics)
        positives = Moments(negatives.count, compute_object_mean(statistics), negatives.factor)
        initial = torch.zeros(len(space.mean) + 1, device=space.mean.device)
        fitted = (
            fit_classifier(initial, positives, negatives, negative_weight=1, steps=n, learning_rate=_LEARNING_RATE)
            for n in _STEPS
        )
        directions = [positives.mean - negatives.mean, *(code[:-1].double() for code in fitted)]
        return calibrate_filters(torch.stack(directions), negatives.mean, statistics)
