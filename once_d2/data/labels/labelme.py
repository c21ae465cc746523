"""Reading LabelMe's JSON, one file for each image."""

import base64
import hashlib
import io
import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from detectron2.structures import BoxMode

from once_d2.utils.cache import get_cache_directory
from once_d2.utils.files import write_atomically

from ..dataset import Dataset, Record
from ..media.images import load_pil_image
from .building import DatasetBuilder, add_error_context, parse_class_name, parse_crowd_flags, read_json
from .geometry import bound_boxes, bound_ellipse, bound_points
from .paths import ImageFinder, find_subdirectory, get_parent_directory

logger = logging.getLogger(__name__)

_RESERVED_LABELS = ("__ignore__", "_background_")
_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and "shapes" in content


def read_labelme(source: Path, paths: Iterable[Path], image_root: Path | None) -> Dataset:
    """Every shape that has an area becomes its bounding box. Shapes with one label and group_id are one object."""
    builder = DatasetBuilder(source, BoxMode.XYXY_ABS, "points in pixels")
    for path in paths:
        content = read_json(path)
        with add_error_context(f"{path} is not valid LabelMe JSON"):
            objects = _group_shapes(content["shapes"], path)
            directories = [path.parent, get_parent_directory(path.parent)]
            if image_root:
                directories = [image_root / find_subdirectory(path, source), image_root]
            image = _find_image(builder.finder, content, path, directories)
            record = builder.add_image(image, content.get("imageWidth"), content.get("imageHeight"))
            for shapes in objects:
                box = bound_boxes([_bound_shape(shape) for shape in shapes])
                builder.add_box(
                    record, shapes[0]["label"], box, **parse_crowd_flags(shapes[0] | (shapes[0].get("flags") or {}))
                )
    return builder.finish(sort_classes=True)


def _group_shapes(shapes: list[Record], path: Path) -> list[list[Record]]:
    objects = defaultdict(list)
    for index, shape in enumerate(shapes):
        if shape.get("shape_type") in _SHAPES_WITHOUT_AREA:
            logger.warning("%s: the %s %r has no area; skipped.", path, shape["shape_type"], shape["label"])
        elif (label := parse_class_name(shape["label"])) not in _RESERVED_LABELS:
            group = shape.get("group_id")
            objects[index if group in (None, "") else (label, str(group))].append(shape)
    return list(objects.values())


def _find_image(finder: ImageFinder, content: Record, path: Path, directories: list[Path]) -> Path:
    name = (content.get("imagePath") or "").replace("\\", "/")
    for candidate in filter(None, (name, PureWindowsPath(name).name, path.stem)):
        if image := finder.find(candidate, directories):
            return image
    if content.get("imageData"):
        return _extract_image(content["imageData"], path)
    if not name:
        raise ValueError("it has neither imagePath nor imageData")
    return directories[0] / name


def _extract_image(encoded: str, path: Path) -> Path:
    """Datasets refer to images by path, so an embedded one is written to a cache."""
    content = base64.b64decode(encoded)
    suffix = ".png" if content.startswith(b"\x89PNG") else ".jpg"
    image = get_cache_directory("embedded") / hashlib.sha256(content).hexdigest()[:32] / (path.stem + suffix)
    if not image.is_file() or image.read_bytes() != content:
        with add_error_context("imageData"):
            load_pil_image(io.BytesIO(content))
        write_atomically(image, content)
    return image


def _bound_shape(shape: Record) -> list[float]:
    x0, y0, x1, y1 = bound_points(shape["points"])
    match shape.get("shape_type"):
        case "circle":  # Its center, and a point on its edge.
            center, edge = ([float(value) for value in point] for point in shape["points"])
            return bound_ellipse(center[0], center[1], math.dist(center, edge), math.dist(center, edge))
        case "mask":  # The first and the last pixel of the bitmap.
            return [x0, y0, x1 + 1, y1 + 1]
        case None | "polygon" | "rectangle" | "oriented_rectangle" | "rotation" | "quadrilateral" | "cuboid":
            return [x0, y0, x1, y1]
    raise ValueError(f"{shape['label']!r} has the unknown shape_type {shape['shape_type']!r}")
