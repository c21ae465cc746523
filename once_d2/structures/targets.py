"""Dense training targets for boxes. All coordinates are in cells."""

from torch import Tensor

from .box_ops import compute_area, get_cell_centers

_MIN_EXPONENT = -20  # Avoids denormal numbers, which are slow.


def compute_gaussians(centers: Tensor, sigmas: Tensor, height: int, width: int) -> Tensor:
    """Return Gaussians [..., H * W] with x, y `centers` and `sigmas` [..., 2], scaled to 1 at the nearest cell."""
    offsets = centers[..., None, :] - get_cell_centers(height, width, centers.device)
    exponents = -0.5 * (offsets / sigmas[..., None, :]).square().sum(-1)
    return (exponents - exponents.amax(-1, keepdim=True)).clamp(min=_MIN_EXPONENT).exp()


def compute_box_weights(boxes: Tensor, full_weight_side: float = 3.0, min_weight: float = 0.01) -> Tensor:
    """Return weights [...] up to 1 for boxes [..., 4]. The features of a small box are mostly background."""
    return (compute_area(boxes).sqrt() / full_weight_side).clamp(min_weight, 1)
