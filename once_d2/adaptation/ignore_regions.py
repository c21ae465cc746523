"""Finding probable unannotated objects with the model before it is adapted."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torchvision.ops import box_iou
from tqdm import tqdm

from once_d2.codes import ClassRecord
from once_d2.data import Dataset
from once_d2.data.dataset import Record, get_boxes_and_classes, load_record_image
from once_d2.inference.enrollment import make_records, merge_records, read_labeled_images
from once_d2.inference.predictor import Predictor

_FOLD_COUNT = 5
_IGNORE_SCORE_RATIO = 0.8  # Of the default threshold: the minimum score of an ignore region.
_SAME_OBJECT_IOU = 0.3


@dataclass(frozen=True)
class AdaptationImage:
    record: Record
    objects: Instances  # In the image's pixels: `gt_boxes`, `gt_classes`, and `gt_ignore` for unannotated objects.
    classes: list[ClassRecord]  # By class index; computed from other images where possible, as at test time.


@torch.no_grad()
def find_ignore_regions(predictor: Predictor, dataset: Dataset) -> list[AdaptationImage]:
    """Return one entry for each record of `dataset`, in which every image and class must have a box."""
    names, merge = dataset.class_names, partial(merge_records, predictor)
    records_by_class: dict[str, dict[int, ClassRecord]] = defaultdict(dict)  # By class, then by image.
    for index, image in enumerate(
        _show_progress(read_labeled_images(dataset), "Reading examples", len(dataset.records))
    ):
        for name, record in make_records(predictor, [image]).items():
            records_by_class[name][index] = record
    merged = {name: reduce(merge, records_by_class[name].values()) for name in names}

    held_out: dict[tuple[str, int], ClassRecord] = {}
    for name, by_image in records_by_class.items():
        for fold in range(min(_FOLD_COUNT, len(by_image))):
            members = list(by_image)[fold::_FOLD_COUNT]
            others = [record for index, record in by_image.items() if index not in members]
            held_out |= dict.fromkeys(((name, i) for i in members), reduce(merge, others) if others else merged[name])

    classes, threshold = predictor.model.solver.solve_classes(merged), _IGNORE_SCORE_RATIO * predictor.default_threshold
    return [
        AdaptationImage(
            record,
            _add_ignore_regions(record, predictor.detect(load_record_image(record), classes, threshold)),
            [held_out.get((name, index), merged[name]) for name in names],
        )
        for index, record in enumerate(_show_progress(dataset.records, "Finding unboxed objects", len(dataset.records)))
    ]


def _add_ignore_regions(record: Record, detections: Instances) -> Instances:
    """Users rarely annotate every instance, and the others must not be learned as background."""
    boxes, classes = map(torch.from_numpy, get_boxes_and_classes(record))
    detections = detections[box_iou(detections.pred_boxes.tensor, boxes.float()).amax(1) < _SAME_OBJECT_IOU]
    return Instances(
        detections.image_size,
        gt_boxes=Boxes(torch.cat([boxes.float(), detections.pred_boxes.tensor])),
        gt_classes=torch.cat([classes, detections.pred_classes]),
        gt_ignore=torch.arange(len(boxes) + len(detections)) >= len(boxes),
    )


def _show_progress(images: Iterable[Any], label: str, total: int) -> Iterable[Any]:
    return tqdm(images, label, total, unit="image", disable=None)
