"""Codes by ridge regression of the examples against the background, in closed form."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from .context import (
    CONTEXT,
    NEGATIVES,
    add_negative_examples,
    compute_context_confidence,
    compute_example_context,
    compute_image_context,
    merge_contexts,
)
from .moments import ClassStatistics, Moments, solve_low_rank
from .prototype import Prototype, calibrate_filters, compute_object_mean
from .source import CODE_SOURCE_REGISTRY, SupportSample
from .space import FeatureStatistics

BASE_NEGATIVES = "base_negatives"  # A key that version 1 models add to statistics: [N, 1 + D], weights and mean cells.

_NEGATIVE_WEIGHT = 0.15  # Of one negative example, against 1 for the whole background. K of them weigh √K times this.


@CODE_SOURCE_REGISTRY.register()
class Ridge(Prototype):
    """The filters are p and (Σ + λI)⁻¹p for each λ, where p runs from the background's mean to the examples'.

    The background mixes the training images' cells with those around the examples. Without the latter, everything
    in a new domain, such as a microscope slide, would be closer to the class than to the background.
    Negative examples count as background that the last two filters must give 0 on.

    `solve` also takes a batch: statistics with the same leading dimensions, and without negatives.
    """

    accepts_exemplars = True

    @configurable
    def __init__(self, *, penalties: Sequence[float], context_weight: float):
        super().__init__()
        self.penalties = penalties
        self.context_weight = context_weight

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        keys = cfg.MODEL.ONCE.RIDGE
        return {"penalties": keys.PENALTIES, "context_weight": keys.CONTEXT_WEIGHT}

    def observe(self, sample: SupportSample, space: FeatureStatistics) -> ClassStatistics:
        return super().observe(sample, space) | compute_example_context(sample, space)

    def observe_unlabeled(
        self, cells: Tensor, statistics: ClassStatistics, space: FeatureStatistics
    ) -> ClassStatistics:
        added = compute_image_context(cells.flatten(0, 1), compute_object_mean(statistics).float(), space)
        return statistics | CONTEXT.merge(statistics, added)

    def observe_negatives(self, sample: SupportSample, statistics: ClassStatistics) -> ClassStatistics:
        return add_negative_examples(statistics, sample)

    def merge(self, earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
        return super().merge(earlier, later) | merge_contexts(earlier, later)

    def weigh_context(self, statistics: ClassStatistics, space: FeatureStatistics) -> tuple[Moments, Tensor] | None:
        """Return the class's context and its fraction of the background, or None if it has no context."""
        if not (context := CONTEXT.read(statistics)):
            return None
        # Without a domain shift the context is mostly the class's typical scene, which is informative.
        domain_shift = ((context.mean - space.mean).square().sum(-1) / space.variances.sum()).clamp(max=1)
        return context, self.context_weight * domain_shift * compute_context_confidence(context)

    def solve(self, statistics: ClassStatistics, space: FeatureStatistics) -> Tensor:
        mean, axes, variances = space.mean.double(), space.axes.double(), space.variances.double()
        penalties = [penalty * variances.mean() for penalty in self.penalties]
        rows = axes.new_zeros(0, len(mean))
        if weighted_context := self.weigh_context(statistics, space):
            context, fraction = weighted_context
            rows = context.compute_mixture_rows(mean, fraction) @ axes
            mean, variances = (
                mean.lerp(context.mean.double(), fraction[..., None]),
                (1 - fraction[..., None]) * variances,
            )
            if BASE_NEGATIVES in statistics:
                weights, cells = statistics[BASE_NEGATIVES].split([1, len(mean)], 1)
                rows = torch.cat([rows, weights.sqrt() * (cells - mean) @ axes])
        if negatives := NEGATIVES.read(statistics):
            scatter = torch.cat([negatives.factor.double(), (negatives.mean - mean)[None]])
            rows = torch.cat([rows, (_NEGATIVE_WEIGHT * negatives.count.sqrt()).sqrt() * scatter @ axes])

        # In the basis `axes`, the covariance is diagonal plus a few rows.
        offset = (compute_object_mean(statistics) - mean) @ axes
        directions = [offset, *(solve_low_rank(variances + penalty, rows, offset) for penalty in penalties)]
        return calibrate_filters(torch.stack(directions, -2) @ axes.T, mean, statistics)
