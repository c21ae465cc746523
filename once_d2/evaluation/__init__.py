"""Measuring accuracy."""

from .coco import NamedClassEvaluator, evaluate_model
from .metrics import EvaluationResult, find_seen_classes

__all__ = ["NamedClassEvaluator", "EvaluationResult", "evaluate_model", "find_seen_classes"]
