"""The state of each track, and the counts of one video."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
from detectron2.structures import Instances

from .lines import CountingLine, CrossingCounter


@dataclass
class Track:
    crossings: CrossingCounter | None
    track_id: int = -1  # From 1, once the track is confirmed.
    frame_count: int = 0
    score_sums: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # By class index.


class TrackStore:
    """Finished tracks are reduced to counts, so that an endless video takes constant memory."""

    def __init__(self, class_count: int, min_frames: int, line: CountingLine | None):
        self._min_frames, self._line = min_frames, line
        self._tracks: dict[Hashable, Track] = {}
        self._last_track_id = 0
        self._finished_counts = np.zeros((class_count, 3), np.int64)

    def update(self, keys: Sequence[Hashable], detections: Instances, active_keys: set[Hashable]) -> list[Track]:
        """Add each of a frame's detections to the track of its key, and return those tracks."""
        boxes, classes = detections.pred_boxes.tensor.numpy(), detections.pred_classes.tolist()
        tracks = []
        for key, box, class_index, score in zip(keys, boxes, classes, detections.scores.tolist(), strict=True):
            if key not in self._tracks:
                self._tracks[key] = Track(CrossingCounter(self._line) if self._line else None)
            tracks.append(track := self._tracks[key])
            track.frame_count += 1
            track.score_sums[class_index] += score
            if track.crossings:
                track.crossings.update(box)
            if track.frame_count == self._min_frames:
                track.track_id = self._last_track_id = self._last_track_id + 1
        for key in self._tracks.keys() - active_keys:
            _add_track(self._finished_counts, self._tracks.pop(key))
        return tracks

    def compute_counts(self) -> np.ndarray:
        """[classes, 3]: confirmed tracks, forward crossings and backward crossings."""
        counts = self._finished_counts.copy()
        for track in self._tracks.values():
            _add_track(counts, track)
        return counts


def _add_track(counts: np.ndarray, track: Track) -> None:
    """A track counts once, for the class with the highest sum of scores."""
    if track.track_id >= 0:
        class_index = max(track.score_sums, key=track.score_sums.__getitem__)
        counts[class_index, 0] += 1
        if track.crossings:
            counts[class_index, 1:] += track.crossings.forward_count, track.crossings.backward_count
