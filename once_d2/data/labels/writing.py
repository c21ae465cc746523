"""Writing boxes in the formats that labeling tools read. `read_labels` reads them all back."""

import csv
import io
import json
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import yaml

from once_d2.errors import LabelError
from once_d2.utils.files import create_directory_atomically

from ..boxes import clip_boxes
from ..dataset import Dataset, Record, get_non_crowd_annotations, get_xyxy_box
from .coco import MODEL_LABELED
from .paths import fold_name
from .polygons import compute_corners, join_rings
from .table import escape_formulas

logger = logging.getLogger(__name__)

Files = Iterator[tuple[str, str]]  # Each one's path inside the directory, and its text.

MASK_FORMATS = ("yolo-seg", "yolo-obb")
YOLO_FORMATS = ("yolo", *MASK_FORMATS)

_COCO_ANNOTATION_KEYS = ("area", "iscrowd", "score", "keypoints", "segmentation", "track_id")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_labels(
    dataset: Dataset,
    directory: str | os.PathLike,
    format: str,
    image_root: str | os.PathLike,
    model_name: str = "",
    copy_images: bool = False,
) -> None:
    """Write into a new directory, since an existing one may hold corrections. Image names are relative to `image_root`.

    Args:
        format: a key of `WRITERS`. "coco" and "yolo-seg" write an annotation's "segmentation" polygons, and "yolo-obb"
            its "rotated_box". In the two YOLO formats, an annotation without them is written as its box's corners.
        model_name: the model that drew the boxes, if one did.
        copy_images: for YOLO, whose readers find labels only beside an images/ directory, copy the images into one.
    """
    names = [Path(os.path.relpath(record["file_name"], image_root)).as_posix() for record in dataset.records]
    check_image_names(names, format)
    with create_directory_atomically(directory) as temporary_directory:
        for name, text in WRITERS[format](dataset, names, model_name):
            (temporary_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary_directory / name).write_text(text, "utf-8", "surrogateescape", newline="")
        for record, name in zip(dataset.records, names, strict=True) if copy_images and format in YOLO_FORMATS else ():
            (temporary_directory / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(record["file_name"], temporary_directory / "images" / name)
    if format not in ("coco", "yolo") and any(
        "keypoints" in a for record in dataset.records for a in record["annotations"]
    ):
        logger.warning("The %s format cannot store keypoints; the coco and yolo formats can.", format)


def check_image_names(names: Sequence[str], format: str) -> None:
    """`names` are relative to the image root."""
    if outside := [name for name in names if name.startswith("../")]:
        raise LabelError(f"{outside[0]} is outside the image root.")
    stems = Counter(fold_name(os.path.splitext(name)[0]) for name in names) if format in (*YOLO_FORMATS, "voc") else {}
    if duplicates := [stem for stem, count in stems.items() if count > 1]:
        raise LabelError(
            f"Two images are named {duplicates[0]}, and in {format} format they would share one label file."
        )


def convert_to_coco(dataset: Dataset, names: Sequence[str], model_name: str = "") -> Record:
    """The content of a COCO file. `names` has each record's file name, and `model_name` is as in `write_labels`."""
    class_ids, annotations = _make_ids_valid(dataset.get_class_ids()), []
    image_ids = _make_ids_valid([record["image_id"] for record in dataset.records])
    for record, image_id in zip(dataset.records, image_ids, strict=True):
        for annotation in record["annotations"]:
            x0, y0, x1, y1 = get_xyxy_box(annotation)
            annotations.append(
                {"image_id": image_id, "category_id": class_ids[annotation["category_id"]]}
                | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0}
                | {key: annotation[key] for key in _COCO_ANNOTATION_KEYS if key in annotation}
                | (
                    {"num_keypoints": sum(map(bool, keypoints[2::3]))}
                    if (keypoints := annotation.get("keypoints"))
                    else {}
                )
            )
    return {
        "info": {MODEL_LABELED: [model_name]} if model_name else {},
        "images": [
            {"id": image_id, "file_name": name, "width": record["width"], "height": record["height"]}
            for record, image_id, name in zip(dataset.records, image_ids, names, strict=True)
        ],
        # Ids start at 1, because pycocotools ignores the id 0.
        "annotations": [{"id": annotation_id, **each} for annotation_id, each in enumerate(annotations, 1)],
        "categories": [
            {**dataset.categories.get(name, {}), "id": class_id, "name": name}
            for name, class_id in zip(dataset.class_names, class_ids, strict=True)
        ],
    }


def _make_ids_valid(ids: list[int | str]) -> list[int | str]:
    """COCO's readers index by id and sort the ids, so those that repeat or mix numbers with text are renumbered."""
    is_valid = len(set(ids)) == len(ids) and len({isinstance(each, str) for each in ids}) == 1
    return ids if is_valid else list(range(1, len(ids) + 1))


def _format_coco(dataset: Dataset, names: Sequence[str], model_name: str) -> Files:
    yield "labels.json", json.dumps(convert_to_coco(dataset, names, model_name))


def _format_yolo(dataset: Dataset, names: Sequence[str], model_name: str, task: str = "detect") -> Files:
    ids = dataset.get_class_ids()
    indices = ids if set(ids) == set(range(len(ids))) else list(range(len(ids)))  # YOLO allows no gaps.
    classes = dict(sorted(zip(indices, dataset.class_names, strict=True)))
    keypoints = {index: list(dataset.categories.get(name, {}).get("keypoints", ())) for index, name in classes.items()}
    keypoint_count = max(map(len, keypoints.values()), default=0)
    description = {"train": "images", "val": "images", "nc": len(classes), "names": classes}
    if task != "detect":
        description["task"] = task
    elif keypoint_count:
        description |= {"kpt_shape": [keypoint_count, 3], "kpt_names": keypoints}
    yield "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False)
    stems = [os.path.splitext(name)[0] for name in names]
    # LabelImg reads labels/classes.txt, unless an image named classes needs that file.
    class_list = "classes.txt" if "classes" in map(fold_name, stems) else "labels/classes.txt"
    yield class_list, "".join(" ".join(name.split()) + "\n" for name in classes.values())
    format_values = (
        partial(_format_yolo_box, keypoint_count=keypoint_count)
        if task == "detect"
        else partial(_format_yolo_polygon, task=task)
    )
    for record, stem in zip(dataset.records, stems, strict=True):
        rows = (
            f"{indices[annotation['category_id']]} {format_values(annotation, record)}\n"
            for annotation in get_non_crowd_annotations(record)
        )
        yield f"labels/{stem}.txt", "".join(rows)


def _format_yolo_box(annotation: Record, record: Record, keypoint_count: int) -> str:
    """Ultralytics rejects an image that has a coordinate outside it, or rows of different lengths."""
    size = [record["width"], record["height"]]
    corners = clip_boxes(np.array(get_xyxy_box(annotation)), record["height"], record["width"]).reshape(2, 2) / size
    keypoints = np.zeros((keypoint_count, 3))
    values = np.reshape(annotation.get("keypoints", ()), (-1, 3))[:keypoint_count]
    keypoints[: len(values)] = values / [*size, 1]
    keypoints[(np.abs(keypoints[:, :2] - 0.5) > 0.5).any(1)] = 0
    tokens = [f"{value:.6f}" for value in (*corners.mean(0), *(corners[1] - corners[0]))]
    return " ".join(tokens + [f"{x:.6f} {y:.6f} {visibility:.0f}" for x, y, visibility in keypoints])


def _format_yolo_polygon(annotation: Record, record: Record, task: str) -> str:
    if task == "segment" and annotation.get("segmentation"):
        vertices = join_rings([np.reshape(polygon, (-1, 2)) for polygon in annotation["segmentation"]])
    elif task == "obb" and "rotated_box" in annotation:
        vertices = compute_corners(annotation["rotated_box"])
    else:
        vertices = np.array(get_xyxy_box(annotation))[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    fractions = (vertices / [record["width"], record["height"]]).clip(0, 1)
    return " ".join(f"{value:.6f}" for value in fractions.ravel().tolist())


def _format_voc(dataset: Dataset, names: Sequence[str], model_name: str) -> Files:
    def add_element(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for key, value in children.items():
            ElementTree.SubElement(element, key).text = _NOT_IN_XML.sub("\ufffd", str(value))
        return element

    yield "ImageSets/Main/default.txt", "".join(f"{os.path.splitext(name)[0]}\n" for name in names)
    for record, name in zip(dataset.records, names, strict=True):
        root = add_element(ElementTree.Element(""), "annotation", filename=Path(name).name)
        add_element(root, "size", width=record["width"], height=record["height"], depth=3)
        for annotation in record["annotations"]:
            x0, y0, x1, y1 = map(round, get_xyxy_box(annotation))  # Many tools read only whole numbers.
            label, crowd = dataset.class_names[annotation["category_id"]], annotation.get("iscrowd", 0)
            element = add_element(root, "object", name=label, pose="Unspecified", truncated=0, difficult=crowd)
            add_element(element, "bndbox", xmin=x0 + 1, ymin=y0 + 1, xmax=max(x1, x0 + 1), ymax=max(y1, y0 + 1))
        ElementTree.indent(root)
        yield f"Annotations/{os.path.splitext(name)[0]}.xml", ElementTree.tostring(root, "unicode") + "\n"


def _format_csv(dataset: Dataset, names: Sequence[str], model_name: str) -> Files:
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax", "score"])
    for record, name in zip(dataset.records, names, strict=True):
        boxes = [
            [
                escape_formulas(dataset.class_names[a["category_id"]]),
                *(round(v, 2) for v in get_xyxy_box(a)),
                a.get("score", ""),
            ]
            for a in record["annotations"]
        ]
        writer.writerows(
            [escape_formulas(name), record["width"], record["height"], *box] for box in boxes or [[""] * 6]
        )
    yield "labels.csv", "\ufeff" + file.getvalue()  # Without the mark, Excel garbles accents.


WRITERS: dict[str, Callable[[Dataset, Sequence[str], str], Files]] = {
    "coco": _format_coco,
    "yolo": _format_yolo,
    "yolo-seg": partial(_format_yolo, task="segment"),
    "yolo-obb": partial(_format_yolo, task="obb"),
    "voc": _format_voc,
    "csv": _format_csv,
}
