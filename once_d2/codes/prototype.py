"""The simplest code: the direction from the background to the examples' mean."""

import torch
from torch import Tensor

from once_d2.structures.box_ops import compute_area

from .moments import ClassStatistics
from .source import CODE_SOURCE_REGISTRY, RESPONSES, CodeSource, SupportSample
from .space import FeatureStatistics, pool_boxes

# New instances respond less than the examples that made the filter, by about 1 / (1 + this / √K).
_RESPONSE_SHRINKAGE = 0.7
_EXAMPLES_PER_IMAGE = 3  # Examples in one image are correlated, so together they count as at most this many.


def compute_mean_statistics(objects: Tensor) -> ClassStatistics:
    """Return the `object_` statistics of equally weighted examples with the mean cells [K, D]."""
    count = objects.new_tensor(len(objects))
    return {"object_sum": objects.sum(0), "object_weight": count, "object_count": count}


def compute_object_statistics(
    objects: Tensor, areas: Tensor, counts: Tensor, space: FeatureStatistics
) -> ClassStatistics:
    """Return the `object_` statistics of mean cells [..., K, D], with box areas in cells and `counts` [..., K].

    The weight is area^¼ / ‖whiten(x)‖, which reduces the influence of small boxes and outliers.
    """
    norms = space.whiten(objects).norm(dim=-1).clamp(min=1e-3)
    weights = counts * areas.clamp(min=1e-4) ** 0.25 / norms
    return {
        "object_sum": (weights[..., None] * objects).sum(-2),
        "object_weight": weights.sum(-1),
        "object_length": (weights * norms).sum(-1),
        "object_count": counts.sum(-1),
    }


def sum_object_statistics(earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
    """The sum of their `object_` keys, which either may lack."""
    objects = {key: value for key, value in (earlier | later).items() if key.startswith("object_")}
    return {key: earlier[key] + value if key in earlier and key in later else value for key, value in objects.items()}


def compute_object_mean(statistics: ClassStatistics) -> Tensor:
    """Return the weighted mean cell of the examples, as fp64 [..., D]."""
    return statistics["object_sum"].double() / statistics["object_weight"][..., None]


def calibrate_filters(directions: Tensor, background: Tensor, statistics: ClassStatistics) -> Tensor:
    """Scale and shift fp64 directions [..., F, D] into a code: 0 on `background` [..., D], 1 on new instances."""
    example_response = 1 + _RESPONSE_SHRINKAGE / statistics["object_count"].sqrt()
    separation = (directions @ (compute_object_mean(statistics) - background)[..., None]).clamp(min=1e-12)
    weights = directions * example_response[..., None, None] / separation
    return torch.cat([weights, -weights @ background[..., None]], -1).float()


@CODE_SOURCE_REGISTRY.register()
class Prototype(CodeSource):
    code_layout = RESPONSES
    accepts_exemplars = True

    def observe(self, sample: SupportSample, space: FeatureStatistics) -> ClassStatistics:
        objects = pool_boxes(sample.cells, sample.boxes)
        count = sample.weight * _EXAMPLES_PER_IMAGE / max(len(objects), _EXAMPLES_PER_IMAGE)
        return compute_object_statistics(
            objects, compute_area(sample.boxes), torch.full_like(objects[:, 0], count), space
        )

    def merge(self, earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
        return sum_object_statistics(earlier, later)

    def solve(self, statistics: ClassStatistics, space: FeatureStatistics) -> Tensor:
        background = space.mean.double()
        return calibrate_filters((compute_object_mean(statistics) - background)[None], background, statistics)
