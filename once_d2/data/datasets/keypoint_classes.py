"""The paper's keypoint method: each keypoint is a class, with a small box around it in a crop of its instance.

Both training stages, every code source and the baselines then apply unchanged.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from detectron2.structures import BoxMode

from once_d2.structures.tiles import Tile, make_instance_tile

from ..boxes import has_area
from ..dataset import Dataset, Record, has_keypoints
from ..keypoints import get_keypoint_instances, get_keypoint_names

_BOX_SIDE = 1 / 6  # A fraction of the crop's side: twice the margin around the instance.


def get_keypoint_class_name(class_name: str, keypoint_name: str) -> str:
    return f"{class_name}: {keypoint_name}"


def make_square_tile(box: Sequence[float]) -> Tile:
    return make_instance_tile(box, 1, square=True)


def convert_to_keypoint_classes(dataset: Dataset) -> Dataset:
    """Return one record for each instance, with boxes in its crop's pixels. A class's "group" is its category."""
    categories: dict[str, Record] = {}
    records = []
    for name, keypoints in get_keypoint_names(dataset).items():
        first_label, label = len(categories), dataset.class_names.index(name)
        categories |= {get_keypoint_class_name(name, keypoint): {"group": name} for keypoint in keypoints}
        for record in dataset.records:
            instances = zip(*get_keypoint_instances(record, label, len(keypoints)), strict=True)
            records += [
                _crop_record(record, box, instance_keypoints, first_label) for box, instance_keypoints in instances
            ]
    return Dataset(f"the keypoints of {dataset.name}", records, list(categories), categories)


def select_keypoints(dataset: Dataset, names: Collection[str]) -> Dataset:
    """Return `dataset` with only the keypoints in `names`."""
    all_names = get_keypoint_names(dataset)
    kept = {
        name: [i for i, keypoint in enumerate(keypoints) if keypoint in names] for name, keypoints in all_names.items()
    }

    def filter_keypoints(annotation: Record) -> Record:
        indices = kept[dataset.class_names[annotation["category_id"]]] if has_keypoints(annotation) else []
        return annotation | {"keypoints": [v for i in indices for v in annotation["keypoints"][3 * i : 3 * i + 3]]}

    records = [
        record | {"annotations": list(map(filter_keypoints, record["annotations"]))} for record in dataset.records
    ]
    categories = {name: {"keypoints": [all_names[name][i] for i in indices]} for name, indices in kept.items()}
    return replace(dataset, records=records, categories=categories)


def _crop_record(parent: Record, box: np.ndarray, keypoints: np.ndarray, first_label: int) -> Record:
    tile = make_square_tile(box.tolist())
    half_side = _BOX_SIDE * (tile.box[2] - tile.box[0]) / 2
    boxes = tile.from_image(torch.tensor(np.c_[keypoints[:, :2] - half_side, keypoints[:, :2] + half_side])).numpy()
    annotations = [
        {"bbox": boxes[index].tolist(), "bbox_mode": BoxMode.XYXY_ABS, "category_id": first_label + index}
        for index in np.flatnonzero((keypoints[:, 2] > 0) & has_area(boxes)).tolist()
    ]
    size = {"width": tile.size[0], "height": tile.size[1]}
    return {"file_name": parent["file_name"], "parent": parent, "tile": tile, "annotations": annotations} | size
