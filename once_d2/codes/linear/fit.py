"""The statistics, negatives and prior that the three linear solvers share."""

from abc import abstractmethod
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor
from torch.nn import functional as F

from once_d2.structures.box_ops import get_cell_centers
from once_d2.structures.targets import compute_box_weights

from ..context import (
    CONTEXT,
    add_negative_examples,
    add_negatives_to_background,
    compute_context_confidence,
    compute_example_context,
    compute_image_context,
    merge_contexts,
)
from ..filters import CENTER_LAYOUT, GRID_LAYOUT, MIN_BOX_CENTERNESS, LinearFilters
from ..moments import ClassStatistics, LowRankMomentEstimator, Moments
from ..source import CodeSource, SupportSample
from ..space import FeatureStatistics

CENTERS = LowRankMomentEstimator("centre", 16)  # The positives.
BOXES = LowRankMomentEstimator("box", 48)  # Rows of box features followed by their targets.

_EXAMPLE_LOGIT, _BACKGROUND_LOGIT = -0.8, -7.2
_MIN_POSITIVE_CENTERNESS = 0.5


class LinearFit(CodeSource):
    code_layout: str | tuple[str, ...] = (CENTER_LAYOUT, GRID_LAYOUT)

    @configurable
    def __init__(
        self,
        *,
        negative_weight: float,
        context_fraction: float,
        class_penalty: float,
        box_penalty: float,
        use_prior: bool,
        fit_boxes: bool,
    ):
        super().__init__()
        self.negative_weight = negative_weight
        self.context_fraction = context_fraction
        self.class_penalty = class_penalty
        self.box_penalty = box_penalty
        self.use_prior = use_prior
        self.fit_boxes = fit_boxes

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        keys = cfg.MODEL.ONCE.LINEAR_FIT
        return {
            "negative_weight": keys.NEGATIVE_WEIGHT,
            "context_fraction": keys.CONTEXT_SHARE,
            "class_penalty": keys.CLASS_PENALTY,
            "box_penalty": keys.BOX_PENALTY,
            "use_prior": keys.PRIOR,
            "fit_boxes": keys.FIT_BOXES,
        }

    @abstractmethod
    def fit_class_filter(self, positives: Moments, negatives: Moments, prior: Tensor) -> Tensor:
        """The filter [Dc + 1], from fp64 moments of the class features and the prior's filter."""

    @abstractmethod
    def fit_box_filters(self, pairs: Moments, variance: Tensor, prior: Tensor) -> Tensor:
        """The filters [F - 1, Db + 1], from fp64 moments of BOXES and the background's mean variance there."""

    def observe(self, sample: SupportSample, space: FeatureStatistics) -> ClassStatistics:
        filters, boxes = _get_filters(space), sample.boxes
        height, width, _ = sample.cells.shape
        cells, centerness = sample.cells.flatten(0, 1), filters.compute_centerness(boxes, height, width)
        weights = sample.weight * compute_box_weights(boxes)[:, None]
        positives, box_weights = (
            weights * F.normalize(centerness * (centerness >= min_centerness), p=1)
            for min_centerness in (_MIN_POSITIVE_CENTERNESS, MIN_BOX_CENTERNESS)
        )
        gt_indices, location_indices = box_weights.nonzero().T
        targets = filters.box_targets(
            boxes[gt_indices], get_cell_centers(height, width, cells.device)[location_indices]
        )
        pairs = torch.cat([cells[location_indices, filters.box_channels], targets], 1)
        return (
            CENTERS.estimate(cells, positives.sum(0))
            | BOXES.estimate(pairs, box_weights[gt_indices, location_indices])
            | compute_example_context(sample, space)
        )

    def observe_unlabeled(
        self, cells: Tensor, statistics: ClassStatistics, space: FeatureStatistics
    ) -> ClassStatistics:
        return statistics | CONTEXT.merge(
            statistics, compute_image_context(cells.flatten(0, 1), statistics["centre_mean"], space)
        )

    def observe_negatives(self, sample: SupportSample, statistics: ClassStatistics) -> ClassStatistics:
        return add_negative_examples(statistics, sample)

    def merge(self, earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
        return CENTERS.merge(earlier, later) | BOXES.merge(earlier, later) | merge_contexts(earlier, later)

    def solve(self, statistics: ClassStatistics, space: FeatureStatistics) -> Tensor:
        filters, positives, pairs = _get_filters(space), CENTERS.read(statistics), BOXES.read(statistics)
        if not (positives and pairs):
            raise KeyError("centre_count or box_count")
        columns = torch.arange(len(space.mean) + 1, device=space.mean.device)
        class_columns, box_columns = (
            torch.cat([columns[c], columns[-1:]]) for c in (filters.class_channels, filters.box_channels)
        )
        background = negatives = space.get_background()
        if context := CONTEXT.read(statistics):
            fraction = self.context_fraction * (
                compute_context_confidence(context)
                if self.context_fraction < 1
                else torch.ones_like(compute_context_confidence(context))
            )
            negatives = background.mix_with(context, fraction)
        negatives = add_negatives_to_background(negatives, statistics)
        positives, negatives = (each.select_channels(filters.class_channels) for each in (positives, negatives))

        code = self._select_prior(positives.mean, class_columns, space).double()
        code[0, class_columns] = _calibrate_filter(
            self.fit_class_filter(positives, negatives, code[0, class_columns]), positives, negatives
        )
        if self.fit_boxes:
            variance = background.factor[:, filters.box_channels].square().sum(0).mean()
            code[1:, box_columns] = self.fit_box_filters(
                pairs.select_channels(slice(None)), variance, code[1:, box_columns]
            ).double()
        return code.float()

    def _select_prior(self, example: Tensor, class_columns: Tensor, space: FeatureStatistics) -> Tensor:
        """The code of the base class that scores the examples highest."""
        if not (self.use_prior and len(space.base_class_codes)):
            return _get_filters(space).initial_code.to(example.device)
        logits = space.base_class_codes[:, 0, class_columns].double() @ F.pad(example, (0, 1), value=1)
        return space.base_class_codes[logits.argmax()]


def _calibrate_filter(class_filter: Tensor, positives: Moments, negatives: Moments) -> Tensor:
    """Scale and shift to fixed logits on the two means, so that one threshold serves every class and source."""
    weights = class_filter[:-1].double()
    gain = (_EXAMPLE_LOGIT - _BACKGROUND_LOGIT) / (weights @ (positives.mean - negatives.mean)).clamp(min=1e-6)
    return torch.cat([gain * weights, (_EXAMPLE_LOGIT - gain * weights @ positives.mean)[None]])


def _get_filters(space: FeatureStatistics) -> LinearFilters:
    assert space.filters is not None
    return space.filters
