"""Assigning detections to tracks. This is the only use of ByteTrack."""

from collections.abc import Hashable

import numpy as np
import supervision as sv
from trackers import ByteTrackTracker

from once_d2 import limits

from .motion import PaddedOverlap, RigidStateEstimator

_MIN_PADDED_IOU = 0.15
_BUFFER_FRAME_RATE = 30  # ByteTrack's lost_track_buffer counts frames at this rate.


class Associator:
    """A track is identified by a key from its first detection on, whereas ByteTrack numbers it from its second."""

    def __init__(self, threshold: float, frame_rate: float, max_lost_seconds: float):
        """Detections that score below `threshold` can continue a track, but cannot start one."""
        self._threshold = threshold
        self._tracker = ByteTrackTracker(
            lost_track_buffer=round(max_lost_seconds * _BUFFER_FRAME_RATE),
            frame_rate=frame_rate,
            track_activation_threshold=threshold,
            high_conf_det_threshold=threshold,
            minimum_consecutive_frames=2,
            minimum_iou_threshold=_MIN_PADDED_IOU,
            state_estimator_class=RigidStateEstimator,
            iou=PaddedOverlap(),
        )

    def get_active_keys(self) -> set[Hashable]:
        """The tracks that a later detection can still continue."""
        return set(self._tracker.tracks)

    def update(self, boxes: np.ndarray, scores: np.ndarray) -> list[Hashable | None]:
        """The track key, or None, of each of the next frame's boxes [N, 4] (x0, y0, x1, y1) with scores [N]."""
        limits.check_limit("The number of detections to track in a frame", len(boxes), limits.TRACKED_OBJECTS_PER_FRAME)
        # The result is reordered, so class_id carries each detection's index.
        matched = self._tracker.update(sv.Detections(boxes.astype(float), None, scores, np.arange(len(boxes))))
        tracklets = {tracklet.tracker_id: tracklet for tracklet in self._tracker.tracks}
        new_tracklets = (tracklet for tracklet in self._tracker.tracks if tracklet.age == 0)  # In the result's order.
        keys: list[Hashable | None] = [None] * len(boxes)
        for index, tracker_id in zip(np.asarray(matched.class_id), np.asarray(matched.tracker_id), strict=True):
            if tracker_id >= 0:
                keys[index] = tracklets[tracker_id]
            elif scores[index] >= self._threshold:
                keys[index] = next(new_tracklets)
        return keys
