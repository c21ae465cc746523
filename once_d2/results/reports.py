"""Converting results to reports in the detection schema, and reports to datasets that `write_labels` can save."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from detectron2.structures import BoxMode, Instances

from once_d2.codes import ClassRecord
from once_d2.data import Dataset
from once_d2.data.dataset import Record

from .masks import CroppedMasks
from .objects import sort_labels
from .schema import Detection, Detections

Report = dict[str, Any]  # `schema.Detections`, and the keys that identify its image or frame.

_ANNOTATION_KEYS = {"area": "area", "rotated_box": "rotated_box", "polygons": "segmentation", "track_id": "track_id"}


def create_report(result: Instances, class_names: Sequence[str], point_names: Mapping[str, Sequence[str]]) -> Report:
    """One image's entry of detections.json, without its name. `point_names` has each class that has landmarks."""
    rows = zip(result.pred_classes.tolist(), result.scores.tolist(), result.pred_boxes.tensor.tolist(), strict=True)
    detections: list[Detection] = [
        {"class": class_names[index], "score": round(score, 4), "box_xyxy": _round_values(box)}
        for index, score, box in rows
    ]
    if result.has("class_scores"):
        for detection, class_scores in zip(detections, result.class_scores, strict=True):
            detection["labels"] = {class_names[index]: round(score, 4) for index, score in sort_labels(class_scores)}
    if result.has("track_ids"):
        for detection, track_id in zip(detections, result.track_ids.tolist(), strict=True):
            detection["track_id"] = None if track_id < 0 else track_id
    if result.has("pred_keypoints"):
        for detection, points in zip(detections, result.pred_keypoints.tolist(), strict=True):
            if names := point_names.get(detection["class"]):
                detection["points"] = {
                    name: [round(x, 2), round(y, 2), round(score, 4)]
                    for name, (x, y, score) in zip(names, points, strict=False)
                }
    if result.has("pred_masks"):
        detections = add_mask_fields(detections, result.pred_masks)
    height, width = result.image_size
    return dict(Detections(width=width, height=height, detections=detections))


def add_mask_fields(detections: Sequence[Detection], masks: CroppedMasks) -> list[Detection]:
    """Copies of a report's detections, with the `area`, `rotated_box` and `polygons` of the corresponding masks."""
    return [
        {**detection, "area": area, "rotated_box": box, "polygons": polygons}
        for detection, (area, box, polygons) in zip(detections, _describe_masks(masks), strict=True)
    ]


def add_mask_annotations(annotations: Sequence[Record], masks: CroppedMasks) -> list[Record]:
    """Copies of a dataset's annotations, with the `area`, `rotated_box` and `segmentation` of their masks."""
    return [
        {**annotation, "area": area, "rotated_box": box, "segmentation": polygons}
        for annotation, (area, box, polygons) in zip(annotations, _describe_masks(masks), strict=True)
    ]


def get_categories(records: Mapping[str, ClassRecord]) -> dict[str, Record]:
    """By class name, its id in the label file that it came from, and its landmarks' names."""
    return {
        name: {"id": record.label_id} | ({"keypoints": list(record.point_names)} if record.keypoints else {})
        for name, record in records.items()
    }


def create_dataset(reports: Sequence[Report], categories: Mapping[str, Record]) -> Dataset:
    """Each report also has its "image", and may have an "image_id". `categories` has every class, in order."""
    class_indices = {name: index for index, name in enumerate(categories)}
    records = [
        {
            "file_name": report["image"],
            "image_id": report.get("image_id", default_id),
            "width": report["width"],
            "height": report["height"],
            "annotations": [_create_annotation(each, class_indices[each["class"]]) for each in report["detections"]],
        }
        for default_id, report in enumerate(reports, 1)
    ]
    return Dataset("detections", records, list(categories), categories)


def _create_annotation(detection: Mapping[str, Any], class_index: int) -> Record:
    annotation = {"bbox": detection["box_xyxy"], "bbox_mode": BoxMode.XYXY_ABS, "category_id": class_index}
    annotation["score"] = detection["score"]
    if "points" in detection:
        points = detection["points"].values()
        annotation["keypoints"] = [value for x, y, score in points for value in ((x, y, 2) if score else (0, 0, 0))]
    return annotation | {new: detection[old] for old, new in _ANNOTATION_KEYS.items() if detection.get(old)}


def _describe_masks(masks: CroppedMasks) -> Iterator[tuple[Any, list[float], Any]]:
    areas, boxes = masks.compute_areas().tolist(), masks.compute_rotated_boxes().tensor.tolist()
    return zip(areas, map(_round_values, boxes), masks.compute_polygons(), strict=True)


def _round_values(values: Sequence[float]) -> list[float]:
    return [round(value, 2) for value in values]
