"""Shared by all readers: building a validated Dataset, and raising errors that name the file."""

import csv
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml
from detectron2.structures import BoxMode

from once_d2 import limits
from once_d2.errors import LabelError, LimitError
from once_d2.utils.names import normalize_class_name

from ..boxes import MAX_FRACTION, clip_boxes, has_area
from ..dataset import Dataset, Record, get_xyxy_box
from ..media.images import read_image_size
from .paths import ImageFinder

logger = logging.getLogger(__name__)

_VALUE_ERRORS = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_SYNTAX_ERRORS = (ElementTree.ParseError, csv.Error, yaml.YAMLError)
_ERROR_FRACTION, _MIN_ERROR_COUNT = 0.3, 3  # From these limits, invalid boxes indicate another box convention.
_MIN_KEYPOINT_CONFIDENCE = 0.5  # Ultralytics' threshold.


@contextmanager
def add_error_context(context: object) -> Iterator[None]:
    """Convert a parsing exception to a LabelError whose message starts with `context`."""
    try:
        yield
    except LimitError:
        raise
    except KeyError as error:
        raise LabelError(f"{context}: the key {error} is missing") from error
    except UnicodeDecodeError as error:
        raise LabelError(f"{context} is not UTF-8 text; save it as UTF-8 ({error.reason})") from error
    except _VALUE_ERRORS + _SYNTAX_ERRORS as error:
        raise LabelError(f"{context}: {' '.join(str(error).split())[:400]}") from error


def read_json(path: Path) -> Any:
    limits.check_file_size(path)
    with add_error_context(f"{path} is not valid JSON"):
        return json.loads(path.read_bytes())


def read_text(path: Path) -> str:
    limits.check_file_size(path)
    with add_error_context(path):
        return path.read_text("utf-8-sig")


def read_xml(path: Path) -> ElementTree.Element:
    limits.check_file_size(path)
    with add_error_context(f"{path} is not valid XML"):
        return ElementTree.parse(path).getroot()


def read_listing(path: Path) -> list[str]:
    """The lines that are not blank, each once."""
    if not (entries := list(dict.fromkeys(filter(None, map(str.strip, read_text(path).splitlines()))))):
        raise LabelError(f"{path} lists no image.")
    return entries


def parse_crowd_flags(attributes: Mapping[str, Any]) -> Record:
    """Return an annotation's "iscrowd", and "difficult" if it is one object that is not scored."""

    def is_set(key: str) -> bool:
        text = str(attributes.get(key) or "").strip().lower()
        if text in ("", "false", "no", "unspecified", "none", "true", "yes"):
            return text in ("true", "yes")
        return parse_number(text) != 0

    if is_set("iscrowd") or is_set("is_crowd"):
        return {"iscrowd": 1}
    return {"iscrowd": 1, "difficult": 1} if is_set("difficult") or is_set("ignore") else {"iscrowd": 0}


def parse_number(value: Any) -> float:
    if not math.isfinite(result := float(value)):
        raise ValueError(f"{value} is not a finite number")
    return result


def parse_class_name(value: object) -> str:
    text = str(value) if isinstance(value, str | int | float) else ""
    if not (name := normalize_class_name(text)):
        raise ValueError("a class has no name")
    return name


class DatasetBuilder:
    def __init__(self, source: Path, mode: BoxMode, convention: str, is_relative: bool = False):
        """Collect the images and boxes of the label file or directory `source`.

        Args:
            mode: the format of the boxes passed to `add_box`, in pixels.
            convention: describes the file's box format, in error messages.
            is_relative: the file's coordinates are relative to the image, and the reader converts them to pixels.
        """
        self.source, self.mode, self.convention, self.is_relative = source, mode, convention, is_relative
        self._files: set[str] = set()
        self.finder = ImageFinder()
        self.records: list[Record] = []
        self.categories: dict[str, Record] = {}
        self._labels: dict[str, int] = {}

    def add_class(self, name: object, **category: Any) -> str:
        """Add a class unless its normalized name exists, and return that name."""
        if (name := parse_class_name(name)) not in self.categories:
            limits.check_limit(f"{self.source}: the number of classes", len(self.categories) + 1, limits.CLASSES)
            self._labels[name], self.categories[name] = len(self._labels), category
        return name

    def add_classes(self, categories: Sequence[tuple[object, Record]], box_counts: Sequence[int]) -> None:
        """Of categories that share a name, the one with the most boxes, or else the last, gives the class its id."""
        for name, _ in categories:
            self.add_class(name)
        for index in sorted(range(len(categories)), key=box_counts.__getitem__):
            self.categories[parse_class_name(categories[index][0])] = categories[index][1]

    def add_image(self, path: Path, width: Any = None, height: Any = None, **extras: Any) -> Record:
        """Add and return a record. A size that is absent or not positive is read from the image."""
        if os.fspath(path) in self._files:
            raise ValueError(f"the image {path} is labeled twice")
        self._files.add(os.fspath(path))
        size = [int(parse_number(side or 0)) for side in (height, width)]
        height, width = size if min(size) > 0 else read_image_size(path)
        record = {"file_name": os.fspath(path), "image_id": len(self.records) + 1, "height": height, "width": width}
        self.records.append(record | {"annotations": []} | extras)
        return self.records[-1]

    def add_box(self, record: Record, name: object, box: Sequence[Any], **extras: Any) -> None:
        """Add `box`, in the builder's mode, to `record`. `extras` are further annotation keys."""
        annotation = {"bbox": [parse_number(value) for value in box], "bbox_mode": self.mode, "iscrowd": 0}
        if extras.get("keypoints"):
            extras["keypoints"] = _threshold_confidences(extras["keypoints"])
        record["annotations"].append(annotation | {"category_id": self._labels[self.add_class(name)]} | extras)
        limits.check_limit(
            f"{record['file_name']}: the number of boxes", len(record["annotations"]), limits.BOXES_PER_IMAGE
        )

    def finish(self, *, sort_classes: bool = False) -> Dataset:
        """Validate and return the dataset. `sort_classes` makes the class order independent of the file order."""
        dataset = Dataset(str(self.source), self.records, list(self.categories), self.categories)
        rows = [[*a["bbox"], r["width"], r["height"]] for r in self.records for a in r["annotations"]]
        if rows and (message := self._find_convention_error(np.array(rows, dtype=float))):
            raise LabelError(f"{self.source}: its boxes {message}. Expected {self.convention}.")
        _drop_empty_boxes(dataset)
        _drop_duplicate_boxes(self.records)
        assign_unique_ids(self.records)
        return dataset.with_classes(sorted(self.categories)) if sort_classes else dataset

    def _find_convention_error(self, rows: np.ndarray) -> str | None:
        first, second, extents = np.hsplit(rows, 3)
        boxes = rows[:, :4]
        are_small = (boxes.max(1) > 0) & (np.abs(boxes).max(1) <= MAX_FRACTION)
        fractional = boxes[are_small & (are_small.all() | (boxes % 1 != 0).any(1))]
        if len(fractional) and not self.is_relative:
            return f"include fractions of the image, such as {fractional[0].round(4).tolist()}"
        if self.mode == BoxMode.XYWH_ABS:
            could_be_corners = ((first <= second) & (second <= extents + 1)).all()
            overflowing = (first + second > 1.05 * extents).any(1)
            return "look like two corners" if could_be_corners and exceeds_error_limit(overflowing) else None
        return "look like a corner and a size" if exceeds_error_limit(np.any(second < first, axis=1)) else None


def exceeds_error_limit(is_invalid: np.ndarray) -> bool:
    """Whether bool `is_invalid` [N] marks too many boxes to be individual annotation errors."""
    return bool(is_invalid.sum() >= _MIN_ERROR_COUNT and is_invalid.mean() >= _ERROR_FRACTION)


def assign_unique_ids(records: Sequence[Record]) -> None:
    """If two images share an id, as one file name in two directories does, identify all by their paths or numbers."""
    ids = [record["image_id"] for record in records]
    if len(set(ids)) < len(ids):
        paths = [os.path.abspath(record["file_name"]) for record in records]
        root = os.path.commonpath(paths)
        for index, (record, path) in enumerate(zip(records, paths, strict=True), 1):
            record["image_id"] = Path(path).relative_to(root).as_posix() if isinstance(ids[0], str) else index


def _threshold_confidences(keypoints: Sequence[float]) -> list[float]:
    """Convert predicted keypoint confidences to visibility flags. Integer flags are left unchanged."""
    result = list(keypoints)
    if any(value % 1 for value in result[2::3]):
        for index in range(0, len(result) - 2, 3):
            x, y, confidence = result[index : index + 3]
            result[index : index + 3] = [x, y, 2] if confidence >= _MIN_KEYPOINT_CONFIDENCE and (x or y) else [0, 0, 0]
    return result


def _drop_duplicate_boxes(records: Sequence[Record]) -> None:
    """A repeated annotation is one object, which a detector can find only once."""
    for record in records:
        unique: dict[tuple, Record] = {}
        for each in record["annotations"]:
            values = (round(value, 2) for value in (*each["bbox"], *each.get("keypoints", ())))
            unique.setdefault((each["category_id"], each["iscrowd"], *values), each)
        record["annotations"] = list(unique.values())


def _drop_empty_boxes(dataset: Dataset) -> None:
    """Skip boxes that have no area inside their image, unless that would lose a class."""
    skipped = {}
    for record in dataset.records:
        boxes = np.array([get_xyxy_box(annotation) for annotation in record["annotations"]]).reshape(-1, 4)
        for index in np.flatnonzero(~has_area(clip_boxes(boxes, record["height"], record["width"])))[::-1]:
            annotation: Mapping[str, Any] = record["annotations"].pop(index)
            message = f"{dataset.name}: the box {annotation['bbox']} has no area inside {record['file_name']}"
            skipped[message] = dataset.class_names[annotation["category_id"]]
    remaining = dataset.get_annotated_classes()
    for message, name in skipped.items():
        if name not in remaining:
            raise LabelError(f"{message}, and {name!r} has no other example.")
        logger.warning("%s; skipped.", message)
