"""The prototype solver: on features of unit length, the examples' mean is the classifier."""

from torch import Tensor
from torch.nn import functional as F

from ..filters import GRID_LAYOUT
from ..moments import Moments
from ..source import CODE_SOURCE_REGISTRY
from .fit import LinearFit


@CODE_SOURCE_REGISTRY.register()
class LinearPrototype(LinearFit):
    """Ranks cells by their distance from the examples' mean, and keeps the prior's boxes. Nothing is fitted."""

    name = "prototype"
    code_layout = GRID_LAYOUT

    def fit_class_filter(self, positives: Moments, negatives: Moments, prior: Tensor) -> Tensor:
        return F.pad(positives.mean, (0, 1), value=-1)  # For unit vectors, -½‖x - w‖² = w·x - 1.

    def fit_box_filters(self, pairs: Moments, variance: Tensor, prior: Tensor) -> Tensor:
        return prior
