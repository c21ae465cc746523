"""A motion model and a box similarity for ByteTrack that tolerate truncated boxes.

The box of an object that passes under a bar or crosses the image border has one stationary edge. ByteTrack's own model
reads that as deceleration and shrinkage, loses the object, and counts it again when it reappears.
"""

import numpy as np
import supervision as sv
from trackers import BaseIoU
from trackers.utils.state_representations import XYXYStateEstimator

_INITIAL_VELOCITY_VARIANCE = 1000.0  # Large, so that the second observation alone determines the velocity.
_MIN_GROWTH_RATIO = 1.1  # A box that grows faster than this is of an object that is coming into view.
_SIZE_DECAY = 0.98  # For each observation. A box that shrinks faster than this is truncated.
_PADDING_FRACTION = 0.5  # Of a box's longer side.


class RigidStateEstimator(XYXYStateEstimator):
    """A constant-velocity Kalman filter that keeps the object's full size, and follows one edge along each axis."""

    def __init__(self, bbox: np.ndarray):
        super().__init__(bbox)
        self.set_kf_covariances(state_covariance=np.diag([1.0] * 4 + [_INITIAL_VELOCITY_VARIANCE] * 4))
        self._previous_corners = np.reshape(bbox, (2, 2))
        self._has_velocity = False

    def update(self, bbox: np.ndarray | None) -> None:
        """Correct the prediction with an observed x0, y0, x1, y1."""
        if bbox is None:
            return
        observed, predicted = np.reshape(bbox, (2, 2)), self.state_to_bbox().reshape(2, 2)
        observed_size, predicted_size = observed[1] - observed[0], predicted[1] - predicted[0]
        residuals, displacements = observed - predicted, observed - self._previous_corners
        # For each axis, 0 selects the low edge and 1 the high edge. Without a usable prediction, the edge that moved
        # further is the object's own, since image borders and most occluders are stationary.
        is_unpredictable = (observed_size > _MIN_GROWTH_RATIO * predicted_size) | (not self._has_velocity)
        edges = np.where(is_unpredictable, np.abs(displacements).argmax(0), np.abs(residuals).argmin(0))
        size = np.maximum(observed_size, _SIZE_DECAY * predicted_size)

        def extend_edges(corners: np.ndarray) -> np.ndarray:
            low = corners[edges, [0, 1]] - edges * size
            return np.r_[low, low + size]

        self.kf.state[:4, 0] = extend_edges(predicted)
        super().update(extend_edges(observed))
        self._previous_corners, self._has_velocity = observed, True


class PaddedOverlap(BaseIoU):
    """The IoU of boxes that are padded on every side, so that a thin part or a fast object still matches its track."""

    def _compute(self, boxes_1: np.ndarray, boxes_2: np.ndarray) -> np.ndarray:
        return sv.box_iou_batch(_pad_boxes(boxes_1), _pad_boxes(boxes_2))


def _pad_boxes(boxes: np.ndarray) -> np.ndarray:
    padding = _PADDING_FRACTION * (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True)
    return boxes + padding * [-1, -1, 1, 1]
