"""The inputs and targets of a linear head's filters, which a code source needs to fit them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torchvision.ops import box_convert

from once_d2.structures.targets import compute_gaussians

# The layouts of such codes. Filter 0 gives the logit of an object's center, and the rest give its box.
CENTER_LAYOUT = "centre, width, height"
GRID_LAYOUT = "centre, x, y, width, height"

MIN_BOX_CENTERNESS = 0.2  # Cells with at least this centerness regress their object's box.
_RELATIVE_SIGMA = 0.15  # In box sizes.
_MAX_DISTANCE_IN_SIGMAS = 1.8  # Where centerness falls to MIN_BOX_CENTERNESS.


@dataclass(frozen=True)
class LinearFilters:
    class_channels: slice  # Of the D, those that filter 0 reads.
    box_channels: slice  # Those that the others read.
    box_targets: Callable[[Tensor, Tensor], Tensor]  # Boxes [N, 4] and points [N, 2], in cells, to [N, F - 1].
    max_distance: float  # In cells, from an object's center to a cell that predicts its box.
    initial_code: Tensor  # [F, D + 1]: a code that detects nothing.
    gain: Tensor  # [F, D + 1]: each weight's learning rate multiplier.

    def compute_centerness(self, boxes: Tensor, height: int, width: int) -> Tensor:
        """Return a Gaussian [K, H * W] around the center of each of boxes [K, 4] (in cells), with a maximum of 1."""
        centers, sides = box_convert(boxes, "xyxy", "cxcywh").split(2, 1)
        sigmas = (_RELATIVE_SIGMA * sides).clamp(0.5, self.max_distance / _MAX_DISTANCE_IN_SIGMAS)
        return compute_gaussians(centers, sigmas, height, width)
