"""Validating and clipping boxes: arrays [..., 4] of x0, y0, x1, y1 in pixels."""

import numpy as np
from numpy.typing import ArrayLike

from once_d2 import limits
from once_d2.errors import LabelError

MAX_FRACTION = 1.5  # Coordinates in fractions of the image exceed 1 where they were not clipped.
_MIN_SIDE = 0.01  # In pixels. A thinner box is lost in rounding.


def clip_boxes(boxes: np.ndarray, height: int, width: int) -> np.ndarray:
    return boxes.clip(0, [width, height, width, height])


def clip_boxes_to_crop(boxes: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Boxes [N, 4] clipped to a crop, as fp32, and whether each [N] keeps at least a fifth of its area."""
    visible = clip_boxes(boxes, height, width)
    areas, visible_areas = ((b[:, 2:] - b[:, :2]).prod(1) for b in (boxes, visible))
    return visible.astype(np.float32), has_area(visible) & (visible_areas >= 0.2 * areas)


def has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2] >= _MIN_SIDE).all(-1)


def validate_boxes(boxes: ArrayLike, height: int, width: int, context: str) -> np.ndarray:
    """Return float64 [K, 4], clipped to the image, or raise a LabelError whose message starts with `context`."""
    expected = f"{context}: expected a list of one or more boxes [x0, y0, x1, y1] in pixels"
    try:
        array = np.asarray(boxes, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise LabelError(f"{expected} ({error}).") from error
    if array.ndim != 2 or array.shape[1] != 4 or len(array) == 0:
        raise LabelError(f"{expected}, got shape {list(array.shape)}.")
    limits.check_limit(f"{context}: the number of boxes", len(array), limits.BOXES_PER_IMAGE)
    if not np.isfinite(array).all():
        raise LabelError(f"{expected}, got a value that is not finite.")
    clipped = clip_boxes(array, height, width)
    for box in array[~has_area(clipped)]:
        raise LabelError(
            f"{context}: the box {box.tolist()} has no area inside the {width}x{height} image. "
            "Boxes are x0, y0, x1, y1 in pixels, with x0 < x1 and y0 < y1."
        )
    if array.max() <= MAX_FRACTION < min(height, width):
        raise LabelError(
            f"{expected}, but all are near or below 1. Multiply fractions by the image's width and height."
        )
    return clipped
