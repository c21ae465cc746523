"""Choosing a class's threshold from the user's decisions in reviewed images."""

import math
from collections.abc import Sequence

from .store import Transaction

MIN_SCORE_RATIO = 0.3  # Of the model's default threshold. Weaker detections are kept only for a lower manual threshold.

_MAX_DECISIONS = 200  # The latest ones, since scores change as a class gains examples.
_STEP_RATIO = 1.1  # Between candidate thresholds.
_PENALTY = 1.5  # Corrections that a threshold must save for each factor of e by which it differs from the default.
_DECISIONS_SQL = """
SELECT score, status IN ('drawn', 'accepted') AS is_positive FROM annotations JOIN images ON images.id = image
WHERE class_id = ? AND is_reviewed AND score IS NOT NULL ORDER BY images.revision DESC, annotations.id LIMIT ?
"""


def fit_threshold(decisions: Sequence[tuple[float, bool]], default: float) -> float:
    """Return the threshold that would have needed the fewest corrections, regularized toward `default`.

    Args:
        decisions: the score of each detection, and whether it was a true instance.
    """
    exponents = range(math.ceil(math.log(MIN_SCORE_RATIO, _STEP_RATIO)), math.ceil(-math.log(default, _STEP_RATIO)))

    def compute_cost(threshold: float) -> float:
        error_count = sum((score >= threshold) != is_positive for score, is_positive in decisions)
        return error_count + _PENALTY * abs(math.log(threshold / default))

    return min([default, *(round(default * _STEP_RATIO**exponent, 4) for exponent in exponents)], key=compute_cost)


def compute_automatic_threshold(transaction: Transaction, class_id: str, default: float) -> float:
    rows = transaction.run_query(_DECISIONS_SQL, class_id, _MAX_DECISIONS)
    return fit_threshold([(row["score"], bool(row["is_positive"])) for row in rows], default)
