"""Reading Label Studio's JSON and JSON-MIN. Coordinates are percentages of the image."""

import logging
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from detectron2.structures import BoxMode

from once_d2.errors import LabelError

from ..dataset import Dataset, Record
from ..image_files import IMAGE_SUFFIXES
from .building import DatasetBuilder, add_error_context, parse_number
from .geometry import bound_ellipse, bound_points, bound_rectangle
from .paths import ImageFinder

logger = logging.getLogger(__name__)

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
_GEOMETRY_KEYS = {"x", "points", "rle", "sequence", "vertices", "imageDataURL"}


def is_label_studio(content: Any) -> bool:
    tasks = content if isinstance(content, list) else [content]
    return any(
        isinstance(task, dict)
        and (isinstance(task.get("data"), dict) or "annotation_id" in task or _list_regions(task))
        for task in tasks
    )


def read_label_studio(content: Any, path: Path, image_root: Path | None) -> Dataset:
    """Build a dataset from `content`, the parsed file `path`. Unannotated tasks are omitted: they are not negatives."""
    builder = DatasetBuilder(path, BoxMode.XYXY_ABS, "coordinates in percent of the image", is_relative=True)
    for index, task in enumerate(content if isinstance(content, list) else [content], 1):
        with add_error_context(f"{path}, task {index}"):
            regions = _select_regions(task) if "data" in task else _list_regions(task)
            if regions is None or not ("data" in task or regions or task.get("annotation_id")):
                continue
            image = _find_image(builder.finder, task.get("data", task), image_root or path.parent)
            size = [regions[0].get(f"original_{side}") for side in ("width", "height")] if regions else []
            record = builder.add_image(image, *size)
            for region in regions:
                if box := _bound_region(region, record["width"], record["height"]):
                    for label in _get_labels(region):
                        builder.add_box(record, label, box)
                else:
                    logger.warning("%s, task %d: a point or line has no area; skipped.", path, index)
    if not builder.records:
        raise LabelError(f"{path} has no annotated task. Predictions are not read: accept them as annotations.")
    return builder.finish(sort_classes=True)


def _list_regions(task: Record) -> list[Record]:
    """JSON-MIN has a list of regions under the name of each control."""
    values = (each for value in task.values() if isinstance(value, list) for each in value)
    return [each for each in values if isinstance(each, dict) and "original_width" in each]


def _select_regions(task: Record) -> list[Record] | None:
    annotations = task.get("annotations") or task.get("completions") or []
    annotations = [each for each in annotations if not each.get("was_cancelled") and not each.get("skipped")]
    annotations = [each for each in annotations if each.get("ground_truth")] or annotations
    versions = [_merge_results(annotation["result"]) for annotation in annotations]
    if any(version != versions[0] for version in versions):
        raise ValueError(f"it has {len(versions)} annotations that differ; keep one, or mark one as ground truth")
    return versions[0] if versions else None


def _merge_results(results: list[Record]) -> list[Record]:
    """A region's geometry and its labels may be separate results with the same id."""
    regions: dict[object, Record] = defaultdict(dict)
    for index, result in enumerate(results):
        if result.get("item_index"):
            raise ValueError("it has several images")
        size = {key: result[key] for key in ("original_width", "original_height") if key in result}
        regions[result.get("id") or index] |= result.get("value", {}) | size
    return [region for region in regions.values() if _GEOMETRY_KEYS & set(region)]


def _get_labels(region: Record) -> list[str]:
    labels = [label for key, value in region.items() if key.endswith("labels") for label in value]
    if not (labels := labels or region.get("choices") or [path[-1] for path in region.get("taxonomy", ())]):
        raise ValueError("a region has no label")
    return labels


def _bound_region(region: Record, width: int, height: int) -> list[float] | None:
    def to_pixels(x: Any, y: Any) -> list[float]:
        return [parse_number(x) * width / 100, parse_number(y) * height / 100]

    angle = parse_number(region.get("rotation") or 0)
    if "points" in region:
        return bound_points([to_pixels(*point) for point in region["points"]]) if region.get("closed", True) else None
    if "x" not in region:
        raise ValueError("it has a brush, vector or video region; only rectangles, ellipses and polygons are read")
    x, y = to_pixels(region["x"], region["y"])
    if "radiusX" in region:
        radius_x, radius_y = to_pixels(region["radiusX"], region["radiusY"])
        return bound_ellipse(x, y, radius_x, radius_y, angle)
    if "height" not in region and "rectanglelabels" not in region:  # A keypoint.
        return None
    box_width, box_height = to_pixels(region["width"], region["height"])
    return bound_rectangle(bound_points([[x, y], [x + box_width, y + box_height]]), angle, pivot=[x, y])


def _find_image(finder: ImageFinder, data: Record, directory: Path) -> Path:
    names = {key: _parse_url(value) for key, value in data.items() if isinstance(value, str)}
    images = [name for name in names.values() if name.suffix.lower() in IMAGE_SUFFIXES]
    if "image" not in names and len(images) != 1:
        raise ValueError(f"expected one image in its data, found {len(images)}")
    name = names.get("image") or images[0]
    # The server's directories and upload prefix are absent from the user's own copy.
    for candidate in (name, name.parent / _UPLOAD_PREFIX.sub("", name.name)):
        if image := finder.find(str("/" / candidate), [directory]):
            return image
    raise ValueError(f"its image {name.name} is not in {directory}; give its directory as --image-root")


def _parse_url(url: str) -> PurePosixPath:
    """Local storage is served as /data/local-files/?d=PATH."""
    parts = urlsplit(url.replace("+", "%2B"))
    return PurePosixPath(parse_qs(parts.query).get("d", [unquote(parts.path)])[0].replace("\\", "/"))
