"""Keypoint annotations: [P, 3] of x, y in image pixels and visibility (0 unlabeled, 1 occluded, 2 visible)."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from once_d2 import limits
from once_d2.errors import LabelError

from .boxes import clip_boxes
from .dataset import Dataset, Record, get_non_crowd_annotations, get_xyxy_box, has_keypoints, load_record_image

_MAX_BOX_DISTANCE = 1.0  # How far a keypoint may be outside its box, in units of the box's longer side.
_SIDE = re.compile("left|right|(?<![a-z0-9])[lr](?![a-z0-9])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


@dataclass(frozen=True)
class KeypointAnnotation:
    """One instance with its keypoints, in pixels of the upright image."""

    class_name: str
    keypoint_names: tuple[str, ...]
    image: np.ndarray
    box: np.ndarray  # [4]
    keypoints: np.ndarray  # [P, 3]


def validate_keypoints(keypoints: ArrayLike, box: np.ndarray, count: int | None, context: str) -> np.ndarray:
    """Return float64 [`count` or P, 3] for `box` [4], or raise a LabelError that starts with `context`."""
    expected = f"{context}: expected {'a list of' if count is None else count} keypoints [x, y, visibility]"
    try:
        array = np.array(keypoints, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise LabelError(f"{expected} ({error}).") from error
    if array.ndim != 2 or array.shape[1] != 3 or len(array) == 0 or count not in (None, len(array)):
        raise LabelError(f"{expected}, got shape {list(array.shape)}.")
    limits.check_limit(f"{context}: the number of keypoints", len(array), limits.POINTS_PER_CLASS)
    array[array[:, 2] == 0] = 0
    if not np.isfinite(array).all() or (array[:, 2] < 0).any():
        raise LabelError(f"{expected}, got a value that is not finite, or a negative visibility.")
    margin = _MAX_BOX_DISTANCE * (box[2:] - box[:2]).max()
    is_far = ((array[:, :2] < box[:2] - margin) | (array[:, :2] > box[2:] + margin)).any(1) & (array[:, 2] > 0)
    for keypoint in array[is_far]:
        raise LabelError(
            f"{context}: the keypoint {keypoint[:2].tolist()} is far outside its box {box.tolist()}. "
            "Keypoints are in pixels of the whole image; give an unlabeled one the visibility 0."
        )
    return array


def validate_keypoint_names(names: Sequence[str], context: str) -> tuple[str, ...]:
    if isinstance(names, str) or not all(isinstance(name, str) and name.strip() for name in names):
        raise LabelError(f"{context}: the keypoint names must be a list of non-blank strings.")
    if len(set(names)) < len(names):
        raise LabelError(f"{context}: two keypoints have the same name.")
    return tuple(names)


def make_keypoint_names(count: int) -> list[str]:
    return [f"point_{index}" for index in range(count)]


def get_flip_indices(names: Sequence[str]) -> list[int] | None:
    """Return each keypoint's index after a horizontal flip, or None unless `names` form left/right flip pairs."""
    indices = {name.lower(): index for index, name in enumerate(names)}
    flipped_names = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in indices]
    if len(indices) < len(names) or flipped_names == list(indices) or not set(flipped_names) <= set(indices):
        return None
    return [indices[name] for name in flipped_names]


def get_keypoint_names(dataset: Dataset) -> dict[str, tuple[str, ...]]:
    """Return the keypoint names of each class that has a labeled keypoint."""
    counts = {
        dataset.class_names[a["category_id"]]: len(a["keypoints"]) // 3
        for record in dataset.records
        for a in filter(has_keypoints, get_non_crowd_annotations(record))
    }
    listed_names = {
        name: dataset.categories.get(name, {}).get("keypoints") for name in dataset.class_names if name in counts
    }
    return {
        name: validate_keypoint_names(names or make_keypoint_names(counts[name]), f"{dataset.name}, class {name!r}")
        for name, names in listed_names.items()
    }


def get_keypoint_instances(record: Record, label: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return boxes [N, 4] and keypoints [N, count, 3] of class `label`, where a keypoint is labeled."""
    annotations = [a for a in get_non_crowd_annotations(record) if a["category_id"] == label and has_keypoints(a)]
    boxes = clip_boxes(np.reshape([get_xyxy_box(a) for a in annotations], (-1, 4)), record["height"], record["width"])
    triples = ([a["keypoints"][i : i + 3] for i in range(0, len(a["keypoints"]), 3)] for a in annotations)
    keypoints = [
        validate_keypoints(each, box, count, record["file_name"]) for each, box in zip(triples, boxes, strict=True)
    ]
    return boxes, np.reshape(keypoints, (-1, count, 3))


def read_keypoint_annotations(dataset: Dataset) -> Iterator[KeypointAnnotation]:
    """Yield each instance that has a labeled keypoint, loading each image once."""
    names = {dataset.class_names.index(name): each for name, each in get_keypoint_names(dataset).items()}
    for record in dataset.records:
        labels = sorted({a["category_id"] for a in get_non_crowd_annotations(record) if has_keypoints(a)})
        if labels:
            image = load_record_image(record)
        for label in labels:
            for box, keypoints in zip(*get_keypoint_instances(record, label, len(names[label])), strict=True):
                yield KeypointAnnotation(dataset.class_names[label], names[label], image, box, keypoints)
