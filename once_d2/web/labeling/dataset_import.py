"""Importing existing labels into the annotation store."""

import filecmp
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from once_d2.data import Dataset
from once_d2.data.dataset import get_non_crowd_annotations, get_xyxy_box, has_keypoints
from once_d2.data.keypoints import get_keypoint_names
from once_d2.data.media.images import read_image_size
from once_d2.errors import LabelError

from ..image_store import ImageStore
from .operations import AddBox, Editor, SetReviewed, UpdateClass, ensure_class
from .store import AnnotationStore, Row, Transaction


class ImportSummary(NamedTuple):
    box_count: int  # Boxes that the store did not have.
    copied_count: int  # Images that the directory did not have.
    crowd_count: int  # Crowd and difficult boxes, which are left out.


def import_dataset(dataset: Dataset, images: ImageStore, store: AnnotationStore, *, is_reviewed: bool) -> ImportSummary:
    """Add the boxes and keypoints of `dataset` as one undoable edit. On an error nothing changes.

    An image outside the directory is matched to a file with the same bytes, or else copied to uploads/.

    Args:
        is_reviewed: mark the images as completely labeled, except those with a crowd box or a draft.
    """
    for record in dataset.records:
        if (size := read_image_size(record["file_name"])) != (record["height"], record["width"]):
            raise LabelError(
                f"{record['file_name']} is {size[1]}x{size[0]}; its labels say {record['width']}x{record['height']}."
            )
    existing = set(images.list_names())
    names_by_size = defaultdict(list)
    for name in sorted(existing):
        names_by_size[os.path.getsize(images.directory / name)].append(name)
    names: list[str] = []
    try:
        for record in dataset.records:
            path = Path(record["file_name"])
            name = Path(os.path.relpath(path.parent.resolve() / path.name, images.directory)).as_posix()
            if name not in existing:
                copies = (
                    n for n in names_by_size[path.stat().st_size] if filecmp.cmp(path, images.directory / n, False)
                )
                name = next(copies, "") or images.add_image(path.name, path.read_bytes())
            names.append(name)
        with store.begin_write() as transaction:
            _add_records(transaction, images, dataset, names, is_reviewed)
            box_count = sum(table == "annotations" and not before for table, _, before, _ in transaction.changes)
            transaction.record_edit(f"Import {Path(dataset.name).name}", None)
    except BaseException:
        for name in set(names) - existing:
            (images.directory / name).unlink()
        raise
    crowd_count = sum(len(record["annotations"]) - len(get_non_crowd_annotations(record)) for record in dataset.records)
    return ImportSummary(box_count, len(set(names) - existing), crowd_count)


def _add_records(
    transaction: Transaction, images: ImageStore, dataset: Dataset, names: list[str], is_reviewed: bool
) -> None:
    editor, keypoint_names = Editor(transaction, images.read_size), get_keypoint_names(dataset)
    for class_name in dataset.class_names:
        known = ensure_class(transaction, class_name)["keypoint_names"]
        if expected := list(keypoint_names.get(class_name, ())):
            if known and known != expected:
                raise LabelError(f"{dataset.name}: {class_name!r} has the landmarks {expected}; the store has {known}.")
            editor.apply_operation(UpdateClass(class_name=class_name, keypoint_names=expected))
    for name, record in zip(names, dataset.records, strict=True):
        objects = get_non_crowd_annotations(record)
        for annotation in objects:
            fields = {"class_name": dataset.class_names[annotation["category_id"]], "box": get_xyxy_box(annotation)}
            editor.apply_operation(AddBox.model_validate(fields | {"image": name} | _convert_keypoints(annotation)))
        has_draft = any(not row["class_id"] for row in transaction.list_annotations(name))
        if is_reviewed and len(objects) == len(record["annotations"]) and not has_draft:
            editor.apply_operation(SetReviewed(image=name))


def _convert_keypoints(annotation: Row) -> Row:
    values = annotation["keypoints"] if has_keypoints(annotation) else []
    points = [(*values[i : i + 2], min(round(values[i + 2]), 2)) for i in range(0, len(values), 3)]
    return {"keypoints": points or None}
