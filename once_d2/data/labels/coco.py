"""Reading COCO JSON. detectron2's own loader needs fields that many tools omit, and reports errors as assertions."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.structures import BoxMode
from pycocotools import mask

from ..dataset import Dataset, Record
from .building import DatasetBuilder, add_error_context, parse_class_name, parse_crowd_flags, parse_number, read_json
from .geometry import bound_points, bound_rectangle

# A key of "info" that names the models which made a file's boxes. Each of its records gets the key too.
MODEL_LABELED = "model_labelled"


def read_coco(path: str | os.PathLike) -> Dataset:
    return build_coco_dataset(read_json(Path(path)), Path(path), None)


def build_coco_dataset(coco: Any, path: Path, image_root: Path | None) -> Dataset:
    """Build a dataset from `coco`, the parsed content of `path`. `image_root` defaults to the directory of `path`."""
    builder = DatasetBuilder(path, BoxMode.XYWH_ABS, "each bbox as [x, y, width, height] in pixels")
    with add_error_context(f"{path} is not valid COCO JSON"):
        if not isinstance(coco, dict):
            raise ValueError("expected an object with images, annotations and categories")
        names = _add_categories(builder, _index_by_id(coco["categories"], "category"), coco["annotations"])
        is_model_labeled = isinstance(coco.get("info"), dict) and coco["info"].get(MODEL_LABELED)
        root, extras = image_root or path.parent, {MODEL_LABELED: True} if is_model_labeled else {}
        records, by_file_name = {}, {}
        for key, image in _index_by_id(coco["images"], "image").items():
            if image["file_name"] not in by_file_name:  # Merged files list one image under several ids.
                by_file_name[image["file_name"]] = _add_image(builder, image, root, extras)
            records[key] = by_file_name[image["file_name"]]
        for index, annotation in enumerate(coco["annotations"], 1):
            with add_error_context(f"annotation {index}"):
                image_key, category_key = (
                    _normalize_id(annotation["image_id"]),
                    _normalize_id(annotation["category_id"]),
                )
                if image_key not in records or category_key not in names:
                    raise ValueError(f"it has image {image_key} and category {category_key}; one is unlisted")
                _add_annotation(builder, records[image_key], names[category_key], annotation)
    return builder.finish()


def _normalize_id(identifier: object) -> str:
    """Tools write one id as 7, 7.0 or "7"."""
    if not isinstance(identifier, str | int | float):
        raise ValueError("an id is neither a number nor a string")
    return str(int(identifier) if isinstance(identifier, float) and identifier.is_integer() else identifier)


def _index_by_id(entries: list[Record], kind: str) -> dict[str, Record]:
    by_id = {_normalize_id(entry["id"]): entry for entry in entries}
    if any(by_id[_normalize_id(entry["id"])] != entry for entry in entries):
        raise ValueError(f"two {kind} entries share an id")
    return by_id


def _add_categories(builder: DatasetBuilder, categories: dict[str, Record], annotations: list[Any]) -> dict[str, str]:
    """Return the class name of each id. Roboflow adds a parent category 0, which may be named like a class."""
    ids = (each.get("category_id") for each in annotations if isinstance(each, dict))
    counts = Counter(_normalize_id(each) for each in ids if isinstance(each, str | int | float))
    builder.add_classes([_parse_category(each) for each in categories.values()], [counts[key] for key in categories])
    names = {key: parse_class_name(category["name"]) for key, category in categories.items()}
    parents: dict[str, object] = {}
    for key, category in categories.items():
        parent = category.get("supercategory")
        if counts[key] and parent not in (None, "", "none") and parents.setdefault(names[key], parent) != parent:
            raise ValueError(f"{names[key]!r} is a category of both {parents[names[key]]!r} and {parent!r}; rename one")
    return names


def _parse_category(category: Record) -> tuple[object, Record]:
    if category["name"] is None or not str(category["name"]).strip():
        raise ValueError(f"category {category['id']} has no name")
    extras: Record = {"id": category["id"]}
    if category.get("keypoints"):
        extras["keypoints"] = [str(name) for name in category["keypoints"]]
    if category.get("sigmas"):
        extras["sigmas"] = [parse_number(sigma) for sigma in category["sigmas"]]
    return category["name"], extras


def _add_image(builder: DatasetBuilder, image: Record, root: Path, extras: Record) -> Record:
    name = image["file_name"].replace("\\", "/")
    if image.get("concepts") is not None:
        extras = extras | {"concepts": _parse_concepts(image)}
    path = builder.finder.find(name, [root]) or root / name
    return builder.add_image(path, image.get("width"), image.get("height"), image_id=image["id"], **extras)


def _add_annotation(builder: DatasetBuilder, record: Record, name: str, annotation: Record) -> None:
    attributes = annotation["attributes"] if isinstance(annotation.get("attributes"), dict) else {}
    box = _parse_box(annotation, parse_number(attributes.get("rotation") or 0))
    extras = parse_crowd_flags(attributes | annotation) | {
        "area": parse_number(annotation.get("area") or box[2] * box[3])
    }
    if annotation.get("keypoints"):
        extras["keypoints"] = [parse_number(value) for value in annotation["keypoints"]]
    builder.add_box(record, name, box, **extras)


def _parse_box(annotation: Record, angle: float) -> list[float]:
    """CVAT writes a rotated box unrotated, with `angle` among its attributes. Detectron2 writes a bbox_mode."""
    if annotation.get("segmentation") and not any(annotation.get("bbox") or ()):
        return _bound_segmentation(annotation["segmentation"])
    if not isinstance(box := annotation["bbox"], list) or len(box) != 4:
        raise ValueError(f"the bbox {box} is not [x, y, width, height]")
    box, mode = [parse_number(value) for value in box], annotation.get("bbox_mode", BoxMode.XYWH_ABS)
    if mode not in (BoxMode.XYXY_ABS, BoxMode.XYWH_ABS):
        raise ValueError(f"the bbox_mode {mode} is neither 0 (two corners) nor 1 (a corner and a size)")
    x, y, width, height = box if mode == BoxMode.XYWH_ABS else (*box[:2], box[2] - box[0], box[3] - box[1])
    if angle:
        return _convert_corners(bound_rectangle([x, y, x + width, y + height], angle))
    return [x, y, width, height]


def _bound_segmentation(segmentation: Any) -> list[float]:
    if isinstance(segmentation, list):
        return _convert_corners(bound_points(np.hstack(segmentation).reshape(-1, 2)))
    is_compressed = isinstance(segmentation["counts"], str)
    return mask.toBbox(
        segmentation if is_compressed else mask.frPyObjects(segmentation, *segmentation["size"])
    ).tolist()


def _convert_corners(corners: list[float]) -> list[float]:
    return [corners[0], corners[1], corners[2] - corners[0], corners[3] - corners[1]]


def _parse_concepts(image: Record) -> dict[str, float]:
    """Image-level labels: a list of names, or names with their probabilities."""
    value = image["concepts"]
    concepts = dict.fromkeys(value, 1.0) if isinstance(value, list) else value
    if not isinstance(concepts, dict) or not all(isinstance(p, int | float) and 0 <= p <= 1 for p in concepts.values()):
        raise ValueError(f"the concepts of image {image['id']} are not a list of names, or names with probabilities")
    return {str(name): float(probability) for name, probability in concepts.items()}
