"""From examples to codes, and where codes are kept.

Shapes: H, W cells of a feature map; D feature channels; K examples; F filters in a code.
"""

from . import linear, prototype, ridge, sgd  # noqa: F401
from .class_store import ClassStore
from .exemplars import Example
from .moments import ClassStatistics
from .records import ClassRecord
from .source import CODE_SOURCE_REGISTRY, CodeSource, SupportSample, build_code_source
from .space import FeatureStatistics

__all__ = [
    "CODE_SOURCE_REGISTRY",
    "ClassRecord",
    "ClassStore",
    "CodeSource",
    "FeatureStatistics",
    "ClassStatistics",
    "Example",
    "SupportSample",
    "build_code_source",
]
