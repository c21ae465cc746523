"""`once detect` on images. Decoding, detecting and drawing each run in their own thread."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, starmap
from pathlib import Path

from PIL import Image

from once_d2.data import Dataset
from once_d2.data.labels.writing import WRITERS, write_labels
from once_d2.data.media.images import count_pixels, load_first_page, load_pages, load_pil_image
from once_d2.errors import ImageError, LimitError, MultiPageError
from once_d2.results.counts import Counts
from once_d2.results.drawing import draw_detections, draw_heatmaps
from once_d2.results.reports import Report, create_dataset, create_report, get_categories
from once_d2.results.result import DetectionResult
from once_d2.results.saving import save_image
from once_d2.streams import detect_stream
from once_d2.utils.progress import show_progress
from once_d2.utils.streaming import prefetch, prefetch_map

from . import common
from .detect_job import DRAWING_ERRORS, DetectionJob

logger = logging.getLogger(__name__)

_PageId = tuple[Path, int | None]  # The page index is None in a file with one page.
_PageResult = tuple[_PageId, Image.Image, DetectionResult]

_MAX_OVERLAPPED_PIXELS = 25_000_000  # The threads hold up to four images, so a larger one is processed alone.


def detect_in_images(job: DetectionJob, paths: Sequence[Path], *, first_pages_only: bool) -> list[Report]:
    """Save the annotated images, add their counts to `job`, and return the entries of detections.json."""
    reports = []
    progress = show_progress(paths, "Detecting", "image")
    for is_large, group in groupby(progress, lambda path: count_pixels(path) > _MAX_OVERLAPPED_PIXELS):
        for batch in ([path] for path in group) if is_large else [group]:
            reports += _detect_overlapped(job, batch, first_pages_only)
    return reports


def save_reports(job: DetectionJob, reports: list[Report], labels: Dataset | None) -> None:
    """Ids are those of the label file that named the images, or else of the ones that the classes came from."""
    categories = get_categories(job.detector.get_class_records())
    if labels:
        categories = dict(labels.categories) | {
            name: category | {"id": labels.categories.get(name, {}).get("id")} for name, category in categories.items()
        }
        image_ids = {str(Path(record["file_name"])): record["image_id"] for record in labels.records}
        reports = [report | {"image_id": image_ids[report["image"]]} for report in reports]
    common.write_json(job.outputs.detections_path, reports)
    if (label_format := job.args.format) in WRITERS:
        for name in dict.fromkeys(report["image"] for report in reports if "page" in report):
            logger.error("%s is only in detections.json: %s labels cannot refer to its pages.", name, label_format)
            job.write_error_count += 1
        dataset = create_dataset([report for report in reports if "page" not in report], categories)
        directory = job.args.output / label_format
        write_labels(dataset, directory, label_format, job.outputs.input_root, job.model_name, copy_images=True)


def _detect_overlapped(job: DetectionJob, paths: Iterable[Path], first_pages_only: bool) -> list[Report]:
    def skip_page(page_id: _PageId, error: LimitError) -> None:
        job.skip_file(ImageError(f"Cannot search {page_id[0]}: {error}"))

    pages = prefetch(chain.from_iterable(_read_pages(job, path, first_pages_only) for path in paths))
    results = detect_stream(job.snapshot, pages, job.args.threshold, job.args.labels, skip_page)
    return list(prefetch_map(partial(_save_page, job), starmap(partial(_run_optional_models, job), results)))


def _read_pages(job: DetectionJob, path: Path, first_page_only: bool) -> Iterator[tuple[_PageId, Image.Image]]:
    with job.record_errors(path):
        try:
            yield (path, None), load_first_page(path) if first_page_only else load_pil_image(path)
        except MultiPageError:
            for page, image in enumerate(load_pages(path)):
                yield (path, page), image


def _run_optional_models(
    job: DetectionJob, page_id: _PageId, image: Image.Image, result: DetectionResult
) -> _PageResult:
    """Save any landmark heatmaps and add any masks, in the detector's thread."""
    for index, name in enumerate(result.pred_class_names if job.args.heatmaps else ()):
        if point_names := job.snapshot.point_names.get(name):
            (prediction,) = job.detector.landmark_heatmaps(name, image, result.pred_boxes[index].tensor.tolist())
            with job.record_errors(page_id[0], DRAWING_ERRORS):
                output_path = job.outputs.get_image_path(*page_id, f".heatmaps{index}")
                save_image(draw_heatmaps(image, prediction, point_names), output_path)
    return page_id, image, job.add_masks(result, image)


def _save_page(job: DetectionJob, page_result: _PageResult) -> Report:
    (path, page), image, result = page_result
    job.image_counts.append(Counts(path, page, Counter(result.pred_class_names)))
    if not job.args.no_pictures:
        with job.record_errors(path, DRAWING_ERRORS):
            save_image(draw_detections(image, result, job.class_names), job.outputs.get_image_path(path, page))
    report = create_report(result, job.class_names, job.snapshot.point_names)
    return {"image": str(path)} | ({} if page is None else {"page": page}) | report
