"""Box calibration: the systematic difference between a class's annotated boxes and the head's predictions.

A class's *box statistics* are fp32 [3, 7]: the count, sum and sum of squares of each of these, over its examples.

    0, 1  the user's box's center, less that of the head's own box, in sizes of the latter
    2, 3  log of the user's width and height over the head's
    4, 5  log of the user's width and height over the image's side, taking the image as a square
    6     log of `compute_object_sizes`, in pixels
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from once_d2.structures.box_ops import compute_object_sizes

BOX_CALIBRATION_DIM = 10  # The corrections 0-3, then for width and height: the mean log, its variance, the shrinkage.

_MAX_RESIDUAL = 0.7  # A larger one means that the head missed the object.
_INDEPENDENT_BOXES_PER_IMAGE = 3  # With K more than this, an image's boxes count as √(K × this).
_PRIOR_SIGMAS = (0.075, 0.075, 0.15, 0.15, 0.25, 0.25)  # With the weight of _PRIOR_EXAMPLES examples.
_PRIOR_EXAMPLES = 2
_SIGNIFICANCE = 3.0  # A correction of this many squared standard errors is applied by half.
_MIN_SHRINKAGE = 0.1
_SIZE_NOISE = 0.03  # The variance of the head's own log sizes.
_SIZE_KERNEL_SIGMA = 1.5  # In standard deviations. Shrinkage toward the mean size decays over this distance.


def compute_box_statistics(annotated: Tensor, refined: Tensor | None, image_side: float) -> Tensor:
    """Return the statistics [3, 7] of `annotated` boxes [K, 4] and the head's `refined` ones, in the image's pixels."""
    centers, sides = _get_centers_and_sides(annotated)
    refined_centers, refined_sides = _get_centers_and_sides(annotated if refined is None else refined)
    residuals = torch.cat([(centers - refined_centers) / refined_sides, (sides / refined_sides).log()], 1)
    sizes = torch.cat([sides / image_side, compute_object_sizes(annotated)[:, None]], 1).log()
    values = torch.cat([residuals.clamp(-_MAX_RESIDUAL, _MAX_RESIDUAL), sizes], 1)
    box_statistics = torch.stack([torch.ones_like(values), values, values.square()]).sum(1)
    box_statistics[:, :4] *= refined is not None
    return box_statistics * min(1, _INDEPENDENT_BOXES_PER_IMAGE / len(annotated)) ** 0.5


def solve_box_calibration(box_statistics: Tensor | None) -> Tensor:
    """Return [BOX_CALIBRATION_DIM]. It tends to 0, which changes no box, for few or inconsistent examples."""
    if box_statistics is None or not box_statistics[0, 0]:
        return torch.zeros(BOX_CALIBRATION_DIM)
    counts, sums, squares = box_statistics[:, :6]
    means, prior = sums / counts, _PRIOR_EXAMPLES * torch.tensor(_PRIOR_SIGMAS).square()
    variances = (squares - means * sums + prior) / (counts - 1 + _PRIOR_EXAMPLES)
    sample_size_factor = 1 - 1 / counts[0] ** 2
    corrections = means[:4] ** 3 / (means[:4] ** 2 + _SIGNIFICANCE * variances[:4] / counts[:4])
    # The head's size and the examples' are two estimates of an object's, and the one that varies less weighs more.
    size_variances = variances[4:] * (1 + 1 / counts[4:])
    shrinkage = (variances[2:4] / (variances[2:4] + size_variances) - _MIN_SHRINKAGE).clamp(min=0) / (
        1 - _MIN_SHRINKAGE
    )
    return torch.cat([sample_size_factor * corrections, means[4:], size_variances, sample_size_factor * shrinkage])


def calibrate_boxes(boxes: Tensor, box_calibrations: Tensor, image_side: float | Tensor) -> Tensor:
    """Apply calibrations [N, BOX_CALIBRATION_DIM] to boxes [N, 4], in pixels of an image with the side `image_side`."""
    shifts, log_scales, mean_log_sizes, variances, shrinkage = box_calibrations.split(2, 1)
    centers, sides = _get_centers_and_sides(boxes)
    residuals = mean_log_sizes - log_scales - (sides / image_side).log()
    distances = (residuals.square() / (variances + _SIZE_NOISE)).mean(1, keepdim=True)
    margins = (
        sides / 2 * ((log_scales + shrinkage * residuals * (-distances / (2 * _SIZE_KERNEL_SIGMA**2)).exp()).exp() - 1)
    )
    return boxes + torch.cat([shifts * sides - margins, shifts * sides + margins], 1)


def calibrate_class_boxes(
    boxes: Tensor, classes: Tensor, box_calibrations: Sequence[Tensor | None], image_side: float
) -> Tensor:
    """`calibrate_boxes` for boxes [N, 4] whose `classes` [N] index `box_calibrations`. None changes no box."""
    if all(box_calibration is None for box_calibration in box_calibrations):
        return boxes
    stacked = torch.stack(
        [
            torch.zeros(BOX_CALIBRATION_DIM) if box_calibration is None else box_calibration
            for box_calibration in box_calibrations
        ]
    )
    return calibrate_boxes(boxes, stacked.to(boxes.device)[classes], image_side)


def _get_centers_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-3)
