"""Detecting, tracking and counting the objects of a video."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from once_d2.data.media.images import ImageLike
from once_d2.data.media.video import Video, sample_frames
from once_d2.detector import Detector
from once_d2.results.frames import FrameResult
from once_d2.streams import LabelMode, detect_stream

from .association import Associator
from .lines import CountingLine
from .tracks import Track, TrackStore

_LOW_THRESHOLD_RATIO = 0.5  # Detections from this fraction of the threshold continue tracks, but are not reported.


class Tracker:
    """Gives each object one box, one label and a track id, and counts the objects of each class.

    It uses the detector's classes as they are when it is constructed.
    """

    def __init__(
        self,
        detector: Detector,
        *,
        threshold: float | None = None,
        line: Sequence[float] | None = None,
        max_lost_seconds: float = 1.5,
        min_frames: int = 3,
        all_labels: bool = False,
    ):
        """
        Args:
            threshold: the minimum score of a detection. None is the model's default.
            line: x0, y0, x1, y1 in pixels of a segment whose crossings are counted.
            max_lost_seconds: how long an undetected object keeps its track id.
            min_frames: in how many searched frames an object must be detected to get a track id and be counted.
            all_labels: also give `class_scores`, as `Detector.detect_objects` does.
        """
        self._snapshot = detector.get_snapshot()
        self._threshold = detector.default_threshold if threshold is None else threshold
        if not 0 <= self._threshold <= 1:
            raise ValueError(f"threshold must be from 0 to 1, got {threshold}.")
        if not 0 <= max_lost_seconds < math.inf:
            raise ValueError(f"max_lost_seconds must be finite and at least 0, got {max_lost_seconds}.")
        if not isinstance(min_frames, int) or min_frames < 1:
            raise ValueError(f"min_frames must be an integer of at least 1, got {min_frames}.")
        self._line = None if line is None else CountingLine(line)
        self._max_lost_seconds, self._min_frames, self._all_labels = max_lost_seconds, min_frames, all_labels
        self.class_names = self._snapshot.class_names
        self._store = TrackStore(len(self.class_names), min_frames, self._line)

    def track(
        self, source: str | os.PathLike | Video | Iterable[ImageLike], *, stride: int = 1, frame_rate: float = 30.0
    ) -> Iterator[FrameResult]:
        """Yield a result with `detections.track_ids` for each searched frame. Each call restarts the ids and counts.

        A result is delayed by `min_frames - 1` searched frames, so that an object has its id from its first frame on.

        Args:
            source: a video file, or any iterable of images.
            stride: search one frame in this many.
            frame_rate: frames a second of an iterable, before the stride. A video file has its own.

        Raises:
            ImageError: after the last decodable frame, if `source` is the path of a truncated or damaged video.
        """
        video = Video(Path(source)) if isinstance(source, str | os.PathLike) else source
        frame_rate = video.frame_rate if isinstance(video, Video) else frame_rate
        frames = sample_frames(video, stride, frame_rate)
        associator = Associator(self._threshold, frame_rate / stride, self._max_lost_seconds)
        store = self._store = TrackStore(len(self.class_names), self._min_frames, self._line)

        def generate_results() -> Iterator[FrameResult]:
            pending: deque[tuple[FrameResult, list[Track]]] = deque()
            low_threshold = _LOW_THRESHOLD_RATIO * self._threshold
            label_mode: LabelMode = "merged" if self._all_labels else "best"
            for (index, seconds), image, result in detect_stream(self._snapshot, frames, low_threshold, label_mode):
                if self._line and index == 0:
                    self._line.check_intersects(*image.size)
                scores = result.scores.double().numpy()
                keys = associator.update(result.pred_boxes.tensor.numpy(), scores)
                result = result[: (scores >= self._threshold).sum()]
                if self._all_labels:
                    result.class_scores = result.class_scores * (result.class_scores >= self._threshold)
                tracks = store.update(keys[: len(result)], result, associator.get_active_keys())
                pending.append((FrameResult(index, seconds, image, result, self._snapshot.point_names), tracks))
                if len(pending) == self._min_frames:
                    yield _set_track_ids(*pending.popleft())
            while pending:
                yield _set_track_ids(*pending.popleft())
            if isinstance(video, Video) and video is not source:
                video.check_complete()

        return generate_results()

    def get_counts(self) -> dict[str, int]:
        """By class name, the number of distinct objects so far. Each counts for its highest-scoring label overall."""
        return dict(zip(self.class_names, self._store.compute_counts()[:, 0].tolist(), strict=True))

    def get_crossings(self) -> dict[str, tuple[int, int]]:
        """By class name, the forward and backward crossings of the line so far.

        If the line runs from top to bottom, forward is rightward. If it runs from left to right, forward is upward.
        """
        if self._line is None:
            raise ValueError("This tracker has no line. Pass line=(x0, y0, x1, y1) to Tracker.")
        rows = self._store.compute_counts().tolist()
        return {name: (forward, backward) for name, (_, forward, backward) in zip(self.class_names, rows, strict=True)}


def _set_track_ids(frame: FrameResult, tracks: Sequence[Track]) -> FrameResult:
    frame.detections.track_ids = torch.tensor([track.track_id for track in tracks], dtype=torch.int64)
    return frame
