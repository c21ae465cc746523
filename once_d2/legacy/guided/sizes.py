"""The guided head's size statistics, as its ONNX graph takes them.

A class's *sizes* are fp32 [3]: the mean log of object size in pixels, the same in image sides, and one over the
variance of that log. Zeros mean that the size is unknown.
"""

import torch
from torch import Tensor

from once_d2.modeling.heads.localization.size_features import PRIOR_VARIANCE, compute_size_confidence

NUM_SIZES = 3


def convert_size_sums(size_sums: Tensor) -> Tensor:
    """Size sums [3, 4] (`codes.sizes`) to sizes."""
    count, total, squares = size_sums[:, 2]
    if not count:
        return torch.zeros(NUM_SIZES)
    variance = (squares - total**2 / count + PRIOR_VARIANCE) / count * (1 + 1 / count)
    return torch.stack([total / count, (total - size_sums[1, 3]) / count, 1 / variance]).float()


def compute_scalar_priors(sizes: Tensor, image_side: float | Tensor, pixels_per_cell: float | Tensor) -> Tensor:
    """[C, 2] for sizes [C, 3], in an image with the area of a square of `image_side` pixels.

    An image that is larger than the examples' may have finer pixels, or show more. The prior lies between the two.
    """
    in_pixels, in_sides, precisions = sizes.unbind(1)
    log_size_uncertainties = ((in_sides.exp() * image_side).log() - in_pixels) / 2
    expected = ((in_pixels + log_size_uncertainties).exp() / pixels_per_cell).log()
    return torch.stack([expected, compute_size_confidence(1 / precisions + log_size_uncertainties.square())], 1)
