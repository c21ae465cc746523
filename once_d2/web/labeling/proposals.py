"""Proposals: the detections of an image that its annotations do not already account for.

Boxes are x0, y0, x1, y1. The overlaps are scalar Python, because callers compare a few boxes for each of many images.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .store import Row

POSITIVE_STATUSES = ("drawn", "accepted")

_SAME_OBJECT_IOU = 0.5
_CONTAINED_FRACTION = 0.8  # Of the smaller box. The detection is then a part of the annotated object, or a group.


@dataclass(frozen=True)
class ProposalRules:
    thresholds: Mapping[str, float]  # By class name.
    keypoint_names: Mapping[str, Sequence[str]]
    is_multi_label: bool  # Whether an object is proposed under each class that reaches its threshold.


def compute_iou(first: Sequence[float], second: Sequence[float]) -> float:
    intersection = _compute_intersection(first, second)
    return intersection and intersection / (_compute_area(first) + _compute_area(second) - intersection)


def is_nested(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether most of the smaller box is inside the larger one."""
    smaller_area = min(_compute_area(first), _compute_area(second))
    return _compute_intersection(first, second) >= _CONTAINED_FRACTION * smaller_area


def select_labels(detections: Sequence[Row], annotations: Sequence[Row], rules: ProposalRules) -> list[tuple[Row, str]]:
    """Return the (detection, class name) pairs to propose, including those below their class's threshold.

    Args:
        detections: entries of detections.json, with merged "labels" in descending order of score.
        annotations: of the same image, each with its "class_name".
    """
    pairs = []
    for detection in detections:
        labels = [name for name in detection["labels"] if name in rules.thresholds]
        for annotation in annotations:
            labels = labels and _filter_labels(labels, detection["box_xyxy"], annotation, rules.is_multi_label)
        if len(labels) > 1 and not rules.is_multi_label:
            labels = [next((name for name in labels if detection["labels"][name] >= rules.thresholds[name]), labels[0])]
        pairs += [(detection, name) for name in labels]
    return pairs


def make_proposal(image: str, detection: Row, class_name: str, rules: ProposalRules) -> Row:
    """The fields of the `AddBox` that accepts it. The id is deterministic, so that accepting twice adds one box."""
    box, names = detection["box_xyxy"], rules.keypoint_names[class_name]
    points = detection.get("points", {}) if detection["class"] == class_name else {}
    keypoints = [[*points[name][:2], 2] if name in points and points[name][2] else [0, 0, 0] for name in names]
    return {
        "id": hashlib.sha256(repr((image, class_name, box)).encode()).hexdigest()[:32],
        "image": image,
        "class_name": class_name,
        "box": box,
        "proposal_box": box,
        "score": detection["labels"][class_name],
        "keypoints": keypoints if points and names else None,
    }


def find_detection_score(detections: Sequence[Row], box: Sequence[float], class_name: str) -> float | None:
    """The best score with which `box` was detected as `class_name`, or None if it was not."""
    scores = (
        each["score"]
        for each in detections
        if each["class"] == class_name and compute_iou(each["box_xyxy"], box) >= _SAME_OBJECT_IOU
    )
    return max(scores, default=None)


def compute_uncertainty(score: float, threshold: float) -> float:
    """1 for a score at the threshold, falling linearly to 0 at a distance of half the threshold."""
    return max(1 - 2 * abs(score - threshold) / threshold, 0)


def _filter_labels(labels: list[str], box: Sequence[float], annotation: Row, is_multi_label: bool) -> list[str]:
    """Return the `labels` of a detected `box` that remain possible given one annotation."""
    is_positive = annotation["status"] in POSITIVE_STATUSES
    iou = max(compute_iou(box, each) for each in (annotation["box"], annotation["proposal_box"]) if each)
    is_same_object = iou >= _SAME_OBJECT_IOU
    if not is_same_object and not (iou and is_positive and is_nested(box, annotation["box"])):
        return labels
    if not is_multi_label and (is_same_object or labels[0] == annotation["class_name"]):
        return []
    return [name for name in labels if name != annotation["class_name"]]


def _compute_area(box: Sequence[float]) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _compute_intersection(first: Sequence[float], second: Sequence[float]) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    return max(width, 0) and width * max(min(first[3], second[3]) - max(first[1], second[1]), 0)
