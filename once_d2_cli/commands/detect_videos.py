"""`once detect` on videos. This module needs the `video` extra."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ImageDraw

from once_d2.data.media.video import Video, open_video_writer, sample_frames
from once_d2.errors import ImageError
from once_d2.results.counts import Counts
from once_d2.results.reports import Report
from once_d2.streams import detect_stream
from once_d2.tracking import FrameResult, Tracker, write_coco, write_mot
from once_d2.utils.files import open_atomic
from once_d2.utils.streaming import prefetch_map

from .detect_job import DRAWING_ERRORS, DetectionJob


def detect_in_videos(job: DetectionJob, paths: Sequence[Path]) -> None:
    """Save each video's annotated copy, detections and labels, and add its counts to `job`."""
    for path in paths:
        with job.record_errors(path):
            try:
                _detect_in_video(job, Video(path))
            except ValueError as error:  # Too many detections, or a line outside this video's frames.
                raise ImageError(f"Cannot search {path}: {error}") from error


def _detect_in_video(job: DetectionJob, video: Video) -> None:
    args, (video_path, detections_path) = job.args, job.outputs.get_video_paths(video.path)
    tracker = _create_tracker(job) if args.track else None
    frames = tracker.track(video, stride=args.stride) if tracker else _detect_frames(job, video)
    frames = (replace(frame, detections=job.add_masks(frame.detections, frame.image)) for frame in frames)
    drawing_errors: list[Exception] = []

    def draw_frame(frame: FrameResult) -> Report:
        if write_frame and not drawing_errors:
            try:
                write_frame(_render_frame(frame, args.line), frame.seconds)
            except DRAWING_ERRORS as error:
                drawing_errors.append(error)
        return frame.to_report()

    with ExitStack() as stack:
        writer = open_video_writer(video_path, video.frame_rate / args.stride)
        write_frame = None if args.no_pictures else stack.enter_context(writer)
        with open_atomic(detections_path) as temporary_path, open(temporary_path, "w") as file:
            for report in prefetch_map(draw_frame, frames):
                print(json.dumps(report), file=file)
        _record_counts(job, video.path, _read_reports(detections_path), tracker)
        if args.format == "mot":
            write_mot(
                _read_reports(detections_path), job.class_names, job.outputs.get_video_labels_path(video.path, "mot")
            )
        elif args.format == "coco":
            labels_path = job.outputs.get_video_labels_path(video.path, "coco")
            write_coco(_read_reports(detections_path), job.class_names, labels_path, job.model_name)
        if drawing_errors:  # Raised only now, so that the detections are kept and the video is discarded.
            raise OSError(f"{video_path}: {drawing_errors[0]}") from drawing_errors[0]
    video.check_complete()


def _create_tracker(job: DetectionJob) -> Tracker:
    return Tracker(
        job.detector,
        threshold=job.args.threshold,
        line=job.args.line,
        max_lost_seconds=job.args.max_lost_seconds,
        min_frames=job.args.min_frames,
        all_labels=job.args.labels == "merged",
    )


def _detect_frames(job: DetectionJob, video: Video) -> Iterator[FrameResult]:
    frames = sample_frames(video, job.args.stride, video.frame_rate)
    for (index, seconds), image, result in detect_stream(job.snapshot, frames, job.args.threshold, job.args.labels):
        yield FrameResult(index, seconds, image, result, job.snapshot.point_names)


def _render_frame(frame: FrameResult, line: Sequence[float] | None) -> np.ndarray:
    image = frame.draw()
    if line:
        scale = image.width / frame.image.width
        ImageDraw.Draw(image).line([value * scale for value in line], "white", round(max(image.size) / 400))
    return np.asarray(image)


def _read_reports(path: Path) -> Iterator[Report]:
    with open(path) as file:
        yield from map(json.loads, file)


def _record_counts(job: DetectionJob, path: Path, reports: Iterable[Report], tracker: Tracker | None) -> None:
    for report in reports:
        job.frame_count += 1
        if not tracker:
            class_counts = Counter(detection["class"] for detection in report["detections"])
            job.video_counts.append(Counts(path, report["frame"], class_counts))
    if tracker:
        crossings = tracker.get_crossings() if job.args.line else None
        job.video_counts.append(Counts(path, None, +Counter(tracker.get_counts()), crossings))
