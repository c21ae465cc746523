"""Labeled images in detectron2's standard format, together with their class names."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Self

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from PIL import Image

from once_d2.errors import LabelError
from once_d2.utils.metadata import check_registered

from .boxes import clip_boxes
from .media.images import load_image

Record = dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    name: str  # Used in error messages.
    records: list[Record]
    class_names: list[str]  # What the annotations' "category_id" indexes.
    # By class name, the metadata from the label file: its "id", and the names and "sigmas" of its "keypoints".
    categories: Mapping[str, Record] = field(default_factory=dict)
    split: str | None = None  # The split that was read, if the labels have splits.

    @classmethod
    def from_catalog(cls, name: str) -> Self:
        """Load the dataset `name` from detectron2's DatasetCatalog."""
        check_registered(name)
        records = DatasetCatalog.get(name)  # Loading sets the metadata, so it comes first.
        class_names = list(MetadataCatalog.get(name).thing_classes)
        for record in records:
            for annotation in record["annotations"]:
                if not 0 <= annotation["category_id"] < len(class_names):
                    raise LabelError(f"{name}: {record['file_name']} has a category_id outside its thing_classes.")
        return cls(name, records, class_names, MetadataCatalog.get(name).get("categories", {}))

    @classmethod
    def concatenate(cls, parts: Sequence["Dataset"]) -> Self:
        """Join the records of `parts`, with classes matched by name."""
        class_names = list(dict.fromkeys(name for part in parts for name in part.class_names))
        records = [record for part in parts for record in part.with_classes(class_names).records]
        categories = {name: category for part in reversed(parts) for name, category in part.categories.items()}
        return cls(" + ".join(part.name for part in parts), records, class_names, categories)

    def with_classes(self, class_names: Sequence[str]) -> "Dataset":
        """The same images with exactly these classes, in this order. Other classes' boxes are dropped."""
        indices = {name: index for index, name in enumerate(class_names)}
        new_ids = {old: indices[name] for old, name in enumerate(self.class_names) if name in indices}

        def renumber_annotations(annotations: list[Record]) -> list[Record]:
            return [a | {"category_id": new_ids[a["category_id"]]} for a in annotations if a["category_id"] in new_ids]

        records = [record | {"annotations": renumber_annotations(record["annotations"])} for record in self.records]
        return replace(self, records=records, class_names=list(class_names))

    def select_classes(self, names: Collection[str]) -> "Dataset":
        """The same images with only these classes' boxes. Classes keep their order and are renumbered."""
        return self.with_classes([name for name in self.class_names if name in names])

    def with_records(self, records: list[Record]) -> "Dataset":
        return replace(self, records=records)

    def get_class_ids(self) -> list[int | str]:
        """Return each class's id in the label file. Missing and duplicate ids are replaced by unused integers."""
        ids = [self.categories.get(name, {}).get("id") for name in self.class_names]
        unused_ids, id_counts = count(max((i for i in ids if isinstance(i, int)), default=0) + 1), Counter(ids)
        return [i if i is not None and id_counts[i] == 1 else next(unused_ids) for i in ids]

    def filter_annotated(self) -> "Dataset":
        """Drop the images and the classes that have no non-crowd box."""
        dataset = self.select_classes(self.get_annotated_classes())
        return dataset.with_records([record for record in dataset.records if get_non_crowd_annotations(record)])

    def get_annotated_classes(self) -> set[str]:
        """Return the names of the classes that have a non-crowd box."""
        return {
            self.class_names[a["category_id"]] for record in self.records for a in get_non_crowd_annotations(record)
        }

    def sample(self, shots: int | None, seed: int) -> "Dataset":
        """Sample up to `shots` boxes of each class (None for all), independently of the other classes.

        Boxes with keypoints are preferred. Images without a sampled box are dropped.
        """
        if shots is not None and shots < 1:
            raise LabelError(f"shots must be at least 1, got {shots}.")
        by_class = defaultdict(list)
        for index, record in enumerate(self.records):
            for annotation in get_non_crowd_annotations(record):
                by_class[self.class_names[annotation["category_id"]]].append((index, annotation))
        by_image = defaultdict(list)
        for name, boxes in by_class.items():
            if shots is not None and shots < len(boxes):
                boxes = [each for each in boxes if has_keypoints(each[1])] or boxes
            if shots is not None and shots < len(boxes):
                boxes = random.Random(f"{seed} {name}").sample(boxes, shots)
            for index, annotation in boxes:
                by_image[index].append(annotation)
        return self.with_records([self.records[index] | {"annotations": by_image[index]} for index in sorted(by_image)])

    def load_examples(self) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yield each annotated image [H, W, 3] and its boxes [K, 4] (x0, y0, x1, y1 in pixels) by class name."""
        for record in self.records:
            boxes, classes = get_boxes_and_classes(record)
            if len(boxes):
                yield load_record_image(record), {self.class_names[c]: boxes[classes == c] for c in np.unique(classes)}


def get_non_crowd_annotations(record: Record) -> list[Record]:
    return [annotation for annotation in record["annotations"] if not annotation.get("iscrowd")]


def has_keypoints(annotation: Record) -> bool:
    return any(annotation.get("keypoints", ())[2::3])


def get_xyxy_box(annotation: Record) -> list[float]:
    """Return x0, y0, x1, y1 in pixels, not clipped."""
    return BoxMode.convert([float(value) for value in annotation["bbox"]], annotation["bbox_mode"], BoxMode.XYXY_ABS)


def get_boxes_and_classes(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-crowd boxes [N, 4] (x0, y0, x1, y1 in pixels, clipped to the image) and their classes [N]."""
    annotations = get_non_crowd_annotations(record)
    if len(modes := {annotation["bbox_mode"] for annotation in annotations}) == 1:  # One conversion is far faster.
        boxes = BoxMode.convert(np.array([each["bbox"] for each in annotations], float), modes.pop(), BoxMode.XYXY_ABS)
    else:
        boxes = np.array([get_xyxy_box(annotation) for annotation in annotations]).reshape(-1, 4)
    classes = np.array([annotation["category_id"] for annotation in annotations], dtype=np.int64)
    return clip_boxes(boxes, record["height"], record["width"]), classes


def compute_object_fractions(record: Record) -> np.ndarray:
    """Return sqrt(box area / image area) [N] for the non-crowd boxes."""
    boxes, _ = get_boxes_and_classes(record)
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1) / (record["height"] * record["width"]))


def load_record_image(record: Record) -> np.ndarray:
    """Return upright RGB uint8 [H, W, 3], or raise a LabelError if its size differs from the record's."""
    if "tile" in record:  # A part of another record's image.
        return record["tile"].extract_pixels(Image.fromarray(load_record_image(record["parent"])))
    image = load_image(record["file_name"])
    height, width = image.shape[:2]
    if (height, width) != (record["height"], record["width"]):
        raise LabelError(
            f"{record['file_name']} is {width}x{height} when upright, but its labels were made for "
            f"{record['width']}x{record['height']}. Was it resized, or labeled without its EXIF rotation?"
        )
    return image
