"""Negative statistics of a class: its examples' context, unlabeled images, and negative examples."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .moments import ClassStatistics, LowRankMomentEstimator, Moments
from .source import SupportSample
from .space import FeatureStatistics, compute_box_coverage, pool_boxes

CONTEXT = LowRankMomentEstimator("context", 48)  # 36 KB a class at D = 384. Ridge's penalty dominates further ranks.
NEGATIVES = LowRankMomentEstimator("negative", 16)  # The mean cells of the negative examples.

_MAX_EXAMPLE_PROJECTION = 0.5  # Onto the line from the image's mean (0) to the examples' (1); beyond it, not context.
_HALF_CONFIDENCE_CELL_COUNT = 200
_NEGATIVE_FRACTION = 0.2


def compute_example_context(sample: SupportSample, feature_stats: FeatureStatistics) -> ClassStatistics:
    """Return the `context_` statistics of the cells outside the sample's boxes."""
    cells = select_context_cells(sample.cells, sample.boxes, feature_stats)
    return CONTEXT.estimate(cells, torch.full_like(cells[:, 0], sample.weight))


def compute_image_context(cells: Tensor, example: Tensor, feature_stats: FeatureStatistics) -> ClassStatistics:
    """Return the `context_` statistics of an unlabeled image's cells [N, D], given the examples' mean cell [D]."""
    cells = _select_dissimilar_cells(example, cells, feature_stats)
    return CONTEXT.estimate(cells, torch.ones_like(cells[:, 0]))


def select_context_cells(cells: Tensor, boxes: Tensor, feature_stats: FeatureStatistics) -> Tensor:
    """Return the cells [N, D] of a map [H, W, D] that are outside boxes [K, 4] (in cells) and dissimilar to them."""
    outside = compute_box_coverage(boxes, *cells.shape[:2]).amax(0) == 0
    return _select_dissimilar_cells(
        pool_boxes(cells, boxes).mean(0), cells.flatten(0, 1)[outside.flatten()], feature_stats
    )


def is_dissimilar_to_example(
    example: Tensor, cells: Tensor, weights: Tensor, feature_stats: FeatureStatistics
) -> Tensor:
    """[..., N] for cells [..., N, D] with weights [..., N], and the examples' mean cell [..., D].

    Users rarely box every instance, and the others are not background.
    """
    whitened = feature_stats.whiten(cells)
    center = (F.normalize(weights, p=1, dim=-1)[..., None] * whitened).sum(-2, keepdim=True)
    direction = feature_stats.whiten(example)[..., None, :] - center
    return ((whitened - center) * direction).sum(-1) <= _MAX_EXAMPLE_PROJECTION * direction.square().sum(-1)


def _select_dissimilar_cells(example: Tensor, cells: Tensor, feature_stats: FeatureStatistics) -> Tensor:
    return cells[is_dissimilar_to_example(example, cells, torch.ones_like(cells[:, 0]), feature_stats)]


def add_negative_examples(statistics: ClassStatistics, sample: SupportSample) -> ClassStatistics:
    """Return `statistics` with the mean cells of the sample's boxes added as negative examples."""
    objects = pool_boxes(sample.cells, sample.boxes)
    added = NEGATIVES.estimate(objects, torch.full_like(objects[:, 0], sample.weight))
    return statistics | NEGATIVES.merge(statistics, added)


def merge_contexts(earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
    """Return the merged `context_` and `negative_` statistics."""
    return CONTEXT.merge(earlier, later) | NEGATIVES.merge(earlier, later)


def add_negatives_to_background(background: Moments, statistics: ClassStatistics) -> Moments:
    """Return `background` mixed with the negative examples in `statistics`, if there are any."""
    negatives = NEGATIVES.read(statistics)
    return background.mix_with(negatives, background.mean.new_tensor(_NEGATIVE_FRACTION)) if negatives else background


def compute_context_confidence(context: Moments) -> Tensor:
    """Return a weight from 0 to 1 that grows with the number of context cells."""
    return (context.count / (context.count + _HALF_CONFIDENCE_CELL_COUNT)).to(torch.float64)
