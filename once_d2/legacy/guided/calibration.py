"""What the guided head derives from a class's statistics, to correct its scores."""

import torch
from torch import Tensor

from once_d2.codes import ClassStatistics, FeatureStatistics
from once_d2.codes.prototype import compute_object_mean

DEFAULT_SIMILARITIES = (0.6, -1.0)  # Expected and minimum. A minimum of -1 rejects no box.

_PRIOR_PAIR_SIMILARITY = 0.5  # Between two examples of a class, with the weight of one example.
_MAX_EXPECTED_SIMILARITY = 0.66  # A higher one suggests near-duplicate examples.
_MARGIN_SCALE = 0.55  # The margin below the expected similarity m is this times (1 - m)², plus 1 / K².
_NEIGHBOR_COUNT = 5
_SAME_CLASS_SIMILARITY = 0.5  # A base class with a higher whitened cosine may be the one that is being enrolled.


def compute_similarity_bounds(
    statistics: ClassStatistics, code: Tensor, feature_stats: FeatureStatistics
) -> tuple[float, float]:
    """Return the expected and the minimum cosine similarity, in whitened space.

    The first is between a new instance and the examples' mean. The second is between an instance and the code's middle
    filter; a box below it has its score capped.
    """
    if "object_length" not in statistics:
        return DEFAULT_SIMILARITIES
    mean, middle, count = (
        compute_object_mean(statistics).float(),
        code[len(code) // 2],
        statistics["object_count"].clamp(min=1),
    )
    mean_length = feature_stats.whiten(mean).norm()
    # The norm of the mean falls with the examples' mutual similarity.
    squared = (mean_length * statistics["object_weight"] / statistics["object_length"]).square()
    pair_similarity = ((count * squared - 1 + _PRIOR_PAIR_SIMILARITY) / count).clamp(0.05, 1)
    expected = pair_similarity / (pair_similarity + (1 - pair_similarity) / count).sqrt()
    # A filter suppresses what the class shares with its context, so even the mean's similarity is below 1.
    mean_similarity = (middle[:-1] @ mean + middle[-1]) / (
        feature_stats.compute_whitened_norm(middle[:-1]) * mean_length
    ).clamp(min=1e-6)
    clamped = expected.clamp(max=_MAX_EXPECTED_SIMILARITY)
    minimum = mean_similarity * (clamped - _MARGIN_SCALE * (1 - clamped) ** 2 - count**-2)
    return expected.item(), minimum.item()


def find_base_negatives(example: Tensor, feature_stats: FeatureStatistics) -> Tensor:
    """The mean cells [N, D] of the base classes that are nearest to the examples' mean [D], but not the same class."""
    means = feature_stats.get_buffer("familiar")
    cosines = torch.cosine_similarity(feature_stats.whiten(means), feature_stats.whiten(example))
    is_other = cosines < _SAME_CLASS_SIMILARITY
    return means[is_other][cosines[is_other].argsort(descending=True)[:_NEIGHBOR_COUNT]]
