"""`once detect`"""

import argparse
import logging
import os
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from once_d2.data.image_files import find_images, is_image_or_video
from once_d2.data.labels.reading import LABEL_SUFFIXES
from once_d2.data.labels.writing import MASK_FORMATS, WRITERS, YOLO_FORMATS, check_image_names
from once_d2.data.media.file_types import VIDEO_SUFFIXES
from once_d2.errors import ImageError
from once_d2.results.counts import CROSSING_COLUMNS, write_counts
from once_d2.results.saving import VIDEO_LABEL_SUFFIXES, OutputPaths
from once_d2.utils.files import check_directory_is_new

from . import common
from .detect_images import detect_in_images, save_reports
from .detect_job import DetectionJob

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    labels = None
    listing_errors: list[OSError] = []
    if len(args.inputs) == 1 and args.inputs[0].suffix.lower() in LABEL_SUFFIXES and args.inputs[0].is_file():
        labels = common.read_split(args.inputs[0], args.image_root, args.split)
        paths = [Path(record["file_name"]) for record in labels.records]
    else:
        paths = find_images(args.inputs, is_image_or_video, listing_errors.append)
        paths = _exclude_exported_copies(paths, args)
    videos = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    images = [path for path in paths if path.suffix.lower() not in VIDEO_SUFFIXES]
    parents = [path if path.is_dir() else path.parent for path in (*paths, *args.inputs[: not args.image_root])]
    root = os.path.commonpath([os.path.abspath(each) for each in (*parents, *filter(None, [args.image_root]))])
    outputs = OutputPaths(args.output, root)
    args.masks |= args.format in MASK_FORMATS
    args.track &= args.labels != "separate"
    outputs.check_overwrites(images, videos, [*args.inputs, common.get_class_file_path(args)])
    _check_options(args, images, videos, outputs)
    # These need extras, whose absence must be reported before any search.
    video_module = import_module(".detect_videos", __package__) if videos else None
    if args.masks:
        import_module("once_d2.segmentation")

    job = DetectionJob(common.load_detector_with_classes(args), args, outputs)
    for error in listing_errors:
        job.skip_file(ImageError(f"Cannot read {error.filename}: {error.strerror}"))
    if images and (reports := detect_in_images(job, images, first_pages_only=labels is not None)):
        save_reports(job, reports, labels)
    if video_module:
        video_module.detect_in_videos(job, videos)
    if job.image_counts or job.video_counts:
        with job.record_errors(outputs.counts_path):
            write_counts(job.image_counts + job.video_counts, job.class_names, outputs.counts_path)
        _print_summary(job)
    failures = {
        f"{job.skipped_count} of {len(paths) + len(listing_errors)} files could not be read.": job.skipped_count,
        f"{job.write_error_count} of the outputs could not be written.": job.write_error_count,
    }
    if any(failures.values()):
        raise OSError(" ".join(message for message, count in failures.items() if count))


def _check_options(
    args: argparse.Namespace, images: Sequence[Path], videos: Sequence[Path], outputs: OutputPaths
) -> None:
    if args.threshold is not None and not 0 <= args.threshold <= 1:
        raise ValueError(f"--threshold must be from 0 to 1, got {args.threshold}.")
    for option, is_given in [("--line", args.line), ("--format mot", args.format == "mot")]:
        if is_given and not (videos and args.track):
            raise ValueError(f"{option} needs a video and tracking, which --no-track and --labels separate disable.")
    if args.line:
        from once_d2.tracking.lines import CountingLine

        CountingLine(args.line)
    if args.format in VIDEO_LABEL_SUFFIXES:
        for video in videos:
            if (path := outputs.get_video_labels_path(video, args.format)).exists():
                raise FileExistsError(f"{path} exists already, and may hold corrections. Move it, or change --output.")
    elif args.format and videos:
        message = f"--format {args.format} writes labels for images only. For videos, use coco or mot."
        if not images:
            raise ValueError(message)
        logger.warning("%s", message)
    if images and args.format in WRITERS:
        check_directory_is_new(args.output / args.format)
        check_image_names([os.path.relpath(path, outputs.input_root) for path in images], args.format)


def _exclude_exported_copies(paths: list[Path], args: argparse.Namespace) -> list[Path]:
    """Without the images that an earlier YOLO export copied to the output directory, unless they were asked for."""
    directories = [os.path.abspath(args.output / name) for name in YOLO_FORMATS]

    def is_copy(path: Path) -> bool:
        return any(map(Path(os.path.abspath(path)).is_relative_to, directories))

    return paths if any(map(is_copy, args.inputs)) else [path for path in paths if not is_copy(path)] or paths


def _print_summary(job: DetectionJob) -> None:
    groups = [(job.image_counts, "objects", "images", "Found {0} objects in {1} images.")]
    if job.args.track:
        groups += [(job.video_counts, "objects", "videos", "Tracked {0} objects in {2} frames.")]
    else:
        groups += [(job.video_counts, "detections", "frames", "Made {0} detections in {2} frames.")]
    for entries, counted_header, entry_header, message in groups:
        if not entries:
            continue
        totals: Counter[str] = Counter()
        for entry in entries:
            totals.update(entry.objects)
        entry_counts = Counter(name for entry in entries for name in entry.objects)
        crossings = [entry.crossings for entry in entries if entry.crossings is not None]
        rows = [
            (name, totals[name], entry_counts[name], *map(sum, zip(*(each[name] for each in crossings), strict=True)))
            for name in job.class_names
            if totals[name]
        ]
        common.print_table(rows, ["class", counted_header, entry_header, *CROSSING_COLUMNS * bool(crossings)])
        print(message.format(totals.total(), len(entries), job.frame_count))
    if not job.write_error_count:
        print(f"Saved to {job.args.output}")
