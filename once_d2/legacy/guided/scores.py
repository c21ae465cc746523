"""Score calibration, with upper bounds that let inference skip work.

A class score is √(response × similarity). `compute_similarity_bounds` gives the expected and minimum similarity.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from .calibration import DEFAULT_SIMILARITIES

_RAMP_START, _RAMP_END = 0.3, 0.55  # The class scores at which the image-level score is 0 and 1.
_REFERENCE_SIMILARITY = 0.55  # Class scores are scaled up in proportion for a lower expected similarity.
_POWER_EXPONENT = 0.35  # Scores are raised to the power (expected similarity / its default) ** this.
_CAP_MARGIN = 0.025  # The distance below the minimum similarity over which the cap takes effect.
_RETAINED_FRACTION = 0.1  # Of a rejected box's score above the cap.


def compute_image_level_scores(class_scores: Tensor, similarities: Tensor) -> Tensor:
    """Return [C, H, W] from 0 to 1, for class scores [C, H, W] and similarity bounds [C, 2]."""
    return _apply_ramp(_scale_class_scores(class_scores, similarities[:, 0, None, None]))


@dataclass(frozen=True)
class ScoreCalibration:
    """Of N classes, or of boxes by their classes, in one image."""

    max_class_scores: Tensor  # [N]: over all cells
    powers: Tensor  # [N]: they make one threshold suit every class
    min_similarities: Tensor  # [N]

    @classmethod
    def from_class_scores(cls, class_scores: Tensor, similarities: Tensor) -> Self:
        """From class scores [N, H, W] and similarity bounds [N, 2]."""
        expected, minimum = similarities.unbind(1)
        return cls(
            _scale_class_scores(class_scores.amax((1, 2)), expected),
            (expected / DEFAULT_SIMILARITIES[0]) ** _POWER_EXPONENT,
            minimum,
        )

    def __getitem__(self, indices: Tensor) -> "ScoreCalibration":
        return ScoreCalibration(self.max_class_scores[indices], self.powers[indices], self.min_similarities[indices])

    def compute_scores(self, proposal_score: Tensor | float, iou: Tensor | float, class_score: Tensor) -> Tensor:
        """Return scores from 0 to 1 for arguments [N].

        The proposal score and IoU measure objectness, and the class score identity. The fourth root puts the best
        threshold near 0.5.
        """
        return (
            _apply_ramp(self.max_class_scores)
            * (proposal_score * (iou * class_score.minimum(self.max_class_scores)).square()) ** 0.25
        ) ** self.powers

    def cap_low_similarity_scores(self, scores: Tensor, similarities: Tensor, cap: float, threshold: float) -> Tensor:
        """Reduce toward `cap` the `scores` [N] of boxes whose `similarities` [N] are below their class's minimum.

        Rejected boxes keep their order and rank above clutter. If `cap` is below `threshold`, so are their scores.
        """
        strengths = ((self.min_similarities - similarities) / _CAP_MARGIN).clamp(0.0, 1 - _RETAINED_FRACTION)
        excess = (scores - cap).clamp(min=0)
        capped = scores - excess * strengths
        if cap >= threshold:
            return capped
        bounds = (threshold - cap) * (0.9 + 0.09 * scores)  # On the retained excess; increasing, to keep the order.
        return capped - (_RETAINED_FRACTION * excess - bounds).clamp(min=0) * strengths / (1 - _RETAINED_FRACTION)

    def get_upper_bounds(self, proposal_score: Tensor | float = 1.0) -> Tensor:
        """Return the maximum [N] of `compute_scores`, so that skipping boxes below a threshold changes no other box."""
        return self.compute_scores(proposal_score, 1.0, self.max_class_scores)


def _scale_class_scores(class_scores: Tensor, expected_similarities: Tensor) -> Tensor:
    return (class_scores * (_REFERENCE_SIMILARITY / expected_similarities).clamp(min=1)).clamp(max=1)


def _apply_ramp(class_scores: Tensor) -> Tensor:
    return ((class_scores - _RAMP_START) / (_RAMP_END - _RAMP_START)).clamp(0, 1)
