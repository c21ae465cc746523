"""Axis-aligned bounds [x0, y0, x1, y1] of the shapes that labeling tools draw. Angles are clockwise, in degrees."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def bound_points(points: ArrayLike) -> list[float]:
    array = np.array(points, dtype=float)
    if array.ndim != 2 or array.shape[1] != 2 or len(array) < 2:
        raise ValueError("a shape's points are not two or more [x, y]")
    return [*array.min(0).tolist(), *array.max(0).tolist()]


def bound_boxes(boxes: Sequence[Sequence[float]]) -> list[float]:
    return list(boxes[0]) if len(boxes) == 1 else bound_points(np.reshape(boxes, (-1, 2)))


def bound_rectangle(box: Sequence[float], angle: float, pivot: Sequence[float] | None = None) -> list[float]:
    """`box` is rotated about `pivot`, by default its center."""
    if not angle:
        return list(box)
    x0, y0, x1, y1 = box
    origin = np.array(pivot or [(x0 + x1) / 2, (y0 + y1) / 2])
    cosine, sine = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    corners = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]]) - origin
    return bound_points(corners @ np.array([[cosine, sine], [-sine, cosine]]) + origin)


def bound_ellipse(x: float, y: float, radius_x: float, radius_y: float, angle: float = 0) -> list[float]:
    cosine, sine = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    half_width = math.hypot(radius_x * cosine, radius_y * sine)
    half_height = math.hypot(radius_x * sine, radius_y * cosine)
    return [x - half_width, y - half_height, x + half_width, y + half_height]
