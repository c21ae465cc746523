"""The rows of YOLO's text files: a class, then a box, a pose or a polygon, then optionally a score and a track id."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..boxes import MAX_FRACTION

CONVENTION = "each line as class, center x, center y, width and height, in fractions of the image"

_BOX_MARGIN = 0.05  # How far a pose's keypoints may be outside its box, in fractions of the box.
_MIN_POSE_SPAN = 0.6  # Of its box's width or height.
_MIN_TRACK_ROWS = 3


@dataclass(frozen=True)
class RowLayout:
    keypoint_count: int = 0
    keypoint_dimensions: int = 3
    has_track_ids: bool = False

    @classmethod
    def infer(cls, rows: Sequence[np.ndarray]) -> Self:
        """For a dataset without kpt_shape. One row alone cannot tell a polygon from a pose or a tracked box."""
        if not (rows := [row for row in rows if len(row) >= 6 and row[:4].max() <= MAX_FRACTION]):
            return cls()
        lengths = {len(row) for row in rows}
        if len(lengths) == 1 and len(rows[0]) % 3 == 1:
            flags = np.array(rows)[:, 6::3]
            if np.isin(flags, (0, 1, 2)).all() and (flags.max() == 2 or len(rows[0]) % 2 or flags.size > 4):
                return cls(flags.shape[1])
        ends_with_integers = all(row[-1].is_integer() for row in rows)
        if lengths == {6} and ends_with_integers:
            if len(rows) < _MIN_TRACK_ROWS and max(row[-1] for row in rows) <= 1:
                raise ValueError(
                    "its rows could be triangles, or boxes with a score and a track id. "
                    "Remove the track ids, or add `task: segment` to data.yaml"
                )
            return cls(has_track_ids=True)
        for dimensions in (3, 2):
            if len(lengths) <= 2 and np.mean([_resembles_pose(row, dimensions) for row in rows]) >= 0.5:
                raise ValueError(
                    f"its rows look like poses. Add `kpt_shape: [{(min(lengths) - 4) // dimensions}, {dimensions}]` "
                    "to data.yaml, or `task: segment` if they are polygons"
                )
        return cls(has_track_ids=any(row[-1].is_integer() and row[-1] > 1 for row in rows))

    def parse(self, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners [2, 2] and the keypoints [P, 3] of a row without its class, in fractions of the image."""
        length, pose_length = len(row), 4 + self.keypoint_count * self.keypoint_dimensions
        if self.has_track_ids and length >= 6 and row[-1].is_integer():
            row = row[:-1]
        keypoints = np.zeros((0, 3))
        if not self.keypoint_count and len(row) >= 6:
            coordinates, trailing = np.split(row, [len(row) // 2 * 2])
            outline = coordinates.reshape(-1, 2)
            corners = np.stack([outline.min(0), outline.max(0)])
        elif 0 <= len(row) - pose_length <= 2:
            keypoints, trailing = row[4:pose_length].reshape(-1, self.keypoint_dimensions), row[pose_length:]
            if self.keypoint_dimensions == 2:
                keypoints = np.c_[keypoints, 2 * ((keypoints >= 0).all(1) & keypoints.any(1))]
            coordinates = np.r_[row[:4], keypoints[keypoints[:, 2] > 0, :2].flatten()]
            corners = np.stack([row[:2] - row[2:4] / 2, row[:2] + row[2:4] / 2])
        else:
            raise ValueError(f"it has {length + 1} values. Expected {CONVENTION}, then any keypoints of kpt_shape")
        if coordinates.max() > MAX_FRACTION:
            raise ValueError(f"it has the coordinate {coordinates.max():g}. Expected {CONVENTION}")
        if not all(0 <= value <= 1 or value.is_integer() for value in trailing):
            raise ValueError(f"it ends with {trailing[-1]:g}, which is neither a score nor a track id")
        return corners, keypoints


def _resembles_pose(row: np.ndarray, dimensions: int) -> bool:
    """Whether the first four values are a box that encloses the rest, which is not so of a polygon's vertices."""
    center, size, count = row[:2], row[2:4], (len(row) - 4) // dimensions
    keypoints = row[4 : 4 + count * dimensions].reshape(count, dimensions)
    if dimensions == 3:
        keypoints = keypoints[keypoints[:, 2] >= 0.5]
    keypoints = keypoints[(keypoints[:, :2] > 0).any(1), :2]
    if len(keypoints) < (2 if dimensions == 3 else 1) or (np.abs(center - 0.5) + size / 2 > 0.52).any():
        return False
    max_offset = (0.5 + _BOX_MARGIN) * size
    if (np.abs(keypoints - center) > max_offset).any():
        return False
    # A small polygon also fits in the box that its first two vertices would make, but with those, and loosely.
    return bool((np.abs(size - center) > max_offset).any() or (np.ptp(keypoints, axis=0) > _MIN_POSE_SPAN * size).any())
