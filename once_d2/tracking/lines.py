"""Counting an object's crossings of a line segment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from once_d2.data.boxes import MAX_FRACTION

_HYSTERESIS_FRACTION = 0.25  # Of the box's extent across the line: how far past the line its center must be.


class CountingLine:
    """A segment x0, y0, x1, y1 in pixels. If it runs from top to bottom, forward is from left to right."""

    def __init__(self, coordinates: Sequence[float]):
        self.coordinates = np.array(coordinates, float)
        if self.coordinates.shape != (4,) or not np.isfinite(self.coordinates).all():
            raise ValueError(f"line must be four finite numbers x0, y0, x1, y1, got {coordinates}.")
        self._start, end = self.coordinates.reshape(2, 2)
        self.length = math.dist(self._start, end)
        if self.length <= MAX_FRACTION:
            raise ValueError(f"line {self.coordinates.tolist()} is {self.length:g} pixels long. Give it in pixels.")
        dx, dy = (end - self._start) / self.length
        self._axes = np.array([[dx, dy], [dy, -dx]])

    def check_intersects(self, width: int, height: int) -> None:
        """Raise if no part of the segment is inside a frame of this size."""
        (_, across), extent = self.project_box(np.array([0, 0, width, height]))
        low, high = np.sort(self.coordinates.reshape(2, 2), 0)
        if abs(across) >= extent / 2 or (high <= 0).any() or (low >= [width, height]).any():
            raise ValueError(f"line {self.coordinates.tolist()} is outside the {width}x{height} frame.")

    def project_box(self, box: np.ndarray) -> tuple[np.ndarray, float]:
        """The center of `box` (x0, y0, x1, y1) along the line and forward of it, and the box's extent across it."""
        return self._axes @ ((box[:2] + box[2:]) / 2 - self._start), np.abs(self._axes[1]) @ (box[2:] - box[:2])


@dataclass
class CrossingCounter:
    """For one object. Jitter on the line is not a crossing, and a crossing during an occlusion is one."""

    line: CountingLine
    forward_count: int = 0
    backward_count: int = 0
    _position: np.ndarray | None = None  # The latest one on the side of the line that the object is assigned to.

    def update(self, box: np.ndarray) -> None:
        """Add the object's next observed x0, y0, x1, y1."""
        position, extent = self.line.project_box(box)
        if self._position is not None and (position[1] > 0) != (self._position[1] > 0):
            if abs(position[1]) < _HYSTERESIS_FRACTION * extent:
                return
            fraction = self._position[1] / (self._position[1] - position[1])
            if 0 <= self._position[0] + fraction * (position[0] - self._position[0]) <= self.line.length:
                self.forward_count += int(position[1] > 0)
                self.backward_count += int(position[1] <= 0)
        self._position = position
