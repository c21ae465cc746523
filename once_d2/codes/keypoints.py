"""A class's keypoint statistics: the appearance of each of P keypoints, and the distribution of its offset.

A code source treats each keypoint as a class whose examples are one-cell images and whose background is the instances.
An offset is measured from the box's center, in units of its width and height.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from once_d2.structures.box_ops import get_cell_centers

from .moments import ClassStatistics, LowRankMomentEstimator
from .source import CodeSource, SupportSample
from .space import FeatureStatistics

_INSTANCES = LowRankMomentEstimator("instance", 64)  # All the cells of the examples' tiles.
_SUM_KEYS = ("point_count", "place_sum", "place_squares")
_POOLING_SIGMA = 0.7  # Of the Gaussian that pools a point's cells, in cells.
_PRIOR_SIGMAS = (0.27, 0.21)  # Of an offset, with the weight of _PRIOR_EXAMPLES examples.
_PRIOR_EXAMPLES = 3


@dataclass(frozen=True)
class KeypointCodes:
    filters: Tensor  # [P, D + 1]: about 1 on the point and 0 on the rest of an instance
    offsets: Tensor  # [P, 2]
    variances: Tensor  # [P, 2]
    is_annotated: Tensor  # [P]: whether any example had the keypoint


@dataclass(frozen=True)
class KeypointViews:
    """V views of one instance, on the CPU."""

    images: Tensor  # uint8 [V, 3, h, w]
    cells: Tensor  # [V, H, W, D], at unit length
    keypoints: Tensor  # [V, P, 2], in cells
    offsets: Tensor  # [V, P, 2]
    labeled: Tensor  # bool [V, P]


@dataclass(frozen=True, eq=False)
class KeypointStatistics:
    names: tuple[str, ...]
    statistics: ClassStatistics  # The source's statistics for point number i has keys that start "i.".

    def add_instance(self, views: KeypointViews, source: CodeSource) -> "KeypointStatistics":
        """Return these statistics with one more instance."""
        cells = views.cells.flatten(0, 2)
        instance = _INSTANCES.estimate(cells, torch.ones(len(cells)))
        statistics = self.statistics | _INSTANCES.merge(self.statistics, instance)
        offsets = views.offsets * views.labeled[..., None]
        for key, values in zip(_SUM_KEYS, (views.labeled.float(), offsets, offsets.square()), strict=True):
            statistics[key] = statistics.get(key, 0) + values.sum(0)

        feature_stats = _make_instance_statistics(instance)
        distances = (
            get_cell_centers(views.cells.shape[1], views.cells.shape[2], cells.device) - views.keypoints[:, :, None]
        )
        pooled = (-0.5 * (distances / _POOLING_SIGMA).square().sum(-1)).softmax(-1) @ views.cells.flatten(1, 2)
        for view, index in views.labeled.nonzero().tolist():
            one_cell = SupportSample(
                views.images[view], pooled[view, index, None, None].clone, torch.tensor([[0.0, 0, 1, 1]])
            )
            added, previous = source.observe(one_cell, feature_stats), _get_keypoint_statistics(statistics, index)
            statistics |= {
                f"{index}.{key}": value for key, value in (source.merge(previous, added) if previous else added).items()
            }
        return KeypointStatistics(self.names, statistics)

    def solve(self, source: CodeSource) -> KeypointCodes:
        """Return the codes. A keypoint's filter is the mean of its code's broad and selective filters."""
        counts, offset_sum, offset_squares = (self.statistics[key] for key in _SUM_KEYS)
        if len(counts) != len(self.names):
            raise KeyError("the number of keypoint statistics differs from the number of keypoint names")
        is_annotated, counts, feature_stats = (
            counts > 0,
            counts.clamp(min=1)[:, None],
            _make_instance_statistics(self.statistics),
        )
        filters = torch.zeros(len(is_annotated), len(feature_stats.mean) + 1)
        for index in is_annotated.nonzero()[:, 0].tolist():
            filters[index] = source.solve(_get_keypoint_statistics(self.statistics, index), feature_stats).mean(0)
        offsets, prior = offset_sum / counts, _PRIOR_EXAMPLES * torch.tensor(_PRIOR_SIGMAS).square()
        variances = (offset_squares - offsets * offset_sum + prior) / (counts - 1 + _PRIOR_EXAMPLES)
        return KeypointCodes(filters, offsets, variances, is_annotated)


def _get_keypoint_statistics(statistics: ClassStatistics, index: int) -> ClassStatistics:
    return {key.partition(".")[2]: value for key, value in statistics.items() if key.startswith(f"{index}.")}


def _make_instance_statistics(statistics: ClassStatistics) -> FeatureStatistics:
    """Cells have unit length, so the variance outside the low-rank estimate is known. It is spread evenly."""
    if not (moments := _INSTANCES.read(statistics)):
        raise KeyError("the keypoint statistics have no instance_count")
    factor, channels = moments.factor.double(), len(moments.mean)
    residual_variance = (1 - moments.mean.square().sum() - factor.square().sum()).clamp(min=1e-6)
    feature_stats = FeatureStatistics(backbone_name="", feature="", channels=channels, stride=1)
    feature_stats.set_background(moments.mean, factor.T @ factor + torch.eye(channels) * residual_variance / channels)
    return feature_stats
