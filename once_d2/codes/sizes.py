"""How large a class's examples are, and what that predicts for one view of an image.

*Size sums* are fp64 [3, 4]: the count, sum and sum of squares, over the examples, of the log of each of: width, height,
object size, and the side of a square with the image's area. All are in pixels. They add up across sets of examples.

A *size prior* is fp32 [8]: the expected log width, height and object size in cells; the standard deviation of each;
one over the number of examples; and how far off the expectation may be, because the image's size differs from the
examples'. Zeros, in either, mean that the size is unknown.
"""

import torch
from torch import Tensor

from once_d2.structures.box_ops import compute_object_sizes

SIZE_PRIOR_DIM = 8


def sum_sizes(boxes: Tensor, image_sides: Tensor, weights: Tensor | None = None) -> Tensor:
    """The size sums [..., 3, 4] of boxes [..., K, 4], from images with sides [..., K]."""
    sizes = [boxes[..., 2:] - boxes[..., :2], compute_object_sizes(boxes)[..., None], image_sides[..., None]]
    logs = torch.cat([each.double() for each in sizes], -1).clamp(min=1e-3).log()
    powers = torch.stack([torch.ones_like(logs), logs, logs.square()], -2)
    return (powers if weights is None else powers * weights[..., None, None]).sum(-3)


def get_mean_size(size_sums: Tensor) -> Tensor:
    """The geometric mean [...] of object size in pixels. Infinite where unknown."""
    counts = size_sums[..., 0, 0]
    return (size_sums[..., 1, 2] / counts).exp().where(counts > 0, torch.inf)


def compute_size_priors(
    size_sums: Tensor, pixels_per_cell: float | Tensor, image_side: float | Tensor | None
) -> Tensor:
    """Size sums [C, 3, 4] to size priors [C, 8].

    An image that is larger than the examples' may have finer pixels, or may show more. The prior lies halfway between
    the two readings. With `image_side` None it takes the second: objects have the examples' size in pixels.
    """
    counts = size_sums[:, 0, :1]
    means, squares = (size_sums[:, row] / counts.clamp(min=1e-6) for row in (1, 2))
    deviations = (squares - means.square()).clamp(min=0).sqrt()
    shifts = torch.zeros_like(counts) if image_side is None else (image_side / means[:, 3:].exp()).log() / 2
    expected = ((means[:, :3] + shifts).exp() / pixels_per_cell).log()
    priors = torch.cat([expected, deviations[:, :3], 1 / counts.clamp(min=1), shifts.abs()], 1)
    return (priors * (counts > 0)).float()
