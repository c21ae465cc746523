"""Reading YOLO datasets: boxes, polygons and poses."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml
from detectron2.structures import BoxMode

from once_d2 import limits
from once_d2.errors import LabelError

from ..dataset import Dataset, Record
from ..keypoints import make_keypoint_names
from .building import DatasetBuilder, add_error_context, exceeds_error_limit, parse_number, read_text
from .paths import get_parent_directory, list_files
from .splits import select_files
from .yolo_files import find_pairs
from .yolo_rows import CONVENTION, RowLayout

_CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_DESCRIPTIONS = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml", *_CLASS_LISTS, "labels/classes.txt")


def find_description(directory: Path) -> Path | None:
    """Find the file that names a YOLO dataset's classes. For a split's directory it is one or two levels up."""
    ancestors = [get_parent_directory(directory), get_parent_directory(get_parent_directory(directory))]
    parts = {*directory.absolute().parts[-2:], *(entry.name for entry in directory.iterdir())}
    directories = (
        [directory, *ancestors] if parts & {"labels", "images"} and not list_files(directory, [".xml"]) else [directory]
    )
    return next((each / name for each in directories for name in _DESCRIPTIONS if (each / name).is_file()), None)


def find_nested_description(directory: Path, split: str | None) -> Path | None:
    """Find the list of classes where each split's directory has its own."""
    paths = [path for path in list_files(directory, [".txt", ".names", ".labels"]) if path.name in _CLASS_LISTS]
    if len({tuple(read_text(path).split()) for path in paths}) > 1:
        paths = select_files(directory, paths, split)[1]
    for path in paths:
        if read_text(path).split() != read_text(paths[0]).split():
            raise LabelError(f"{paths[0]} and {path} list different classes. Name one of their directories.")
    return paths[0] if paths else None


def read_yolo(source: Path, description: Path, image_root: Path | None, split: str | None) -> Dataset:
    """`source` is the `description` file, or a directory that it describes. An image with no text file is empty."""
    builder = DatasetBuilder(source, BoxMode.XYXY_ABS, CONVENTION, is_relative=True)
    with add_error_context(description):
        content = _read_description(description)
        names, layout = _parse_names(content), _parse_layout(content)
    split, pairs = find_pairs(source, description, content, image_root, split)
    if not any(pairs.values()):
        raise LabelError(f"{source}: found {len(pairs)} images, and no .txt file of labels for any of them.")
    rows = {path: _read_rows(path) for path in pairs.values() if path}
    all_rows = [row for file_rows in rows.values() for row in file_rows.values()]
    if not layout:
        longest = max(rows, key=lambda path: max(map(len, rows[path].values()), default=0))
        with add_error_context(longest):
            layout = RowLayout.infer([row[1:] for row in all_rows])
    with add_error_context(description):
        categories = [(name, _build_category(content, index, name, layout)) for index, name in names.items()]
        counts = Counter(row[0] for row in all_rows)
        builder.add_classes(categories, [counts[index] for index in names])
    overflows = []
    for image, path in pairs.items():
        record = builder.add_image(image, image_id=image.stem)
        for line_number, row in rows[path].items() if path else ():
            with add_error_context(f"{path}, line {line_number}"):
                if row[0] not in names:
                    raise ValueError(f"class {row[0]:g} is not among the {len(names)} names")
                corners, keypoints = layout.parse(row[1:])
                _add_object(builder, record, names[int(row[0])], corners, keypoints)
                overflows.append(bool((np.abs(corners - 0.5) > 0.55).any()))
    if exceeds_error_limit(np.array(overflows or [False])):
        raise LabelError(f"{source}: many boxes reach outside their image. Expected {CONVENTION}.")
    return replace(builder.finish(), split=split)


def _read_description(path: Path) -> Record:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return {"names": read_text(path).rstrip().splitlines()}
    # The base loader keeps every value as text, so that a class named "no" or "007" stays that.
    content = yaml.load(read_text(path), yaml.BaseLoader)
    if not isinstance(content, dict):
        raise ValueError("expected the keys names, train and val")
    class_list = next((each for name in _CLASS_LISTS if (each := path.with_name(name)).is_file()), None)
    return _read_description(class_list) | content if class_list and "names" not in content else content


def _parse_names(content: Record) -> dict[int, str]:
    if "names" not in content and "nc" in content:  # Ultralytics' own default names.
        limits.check_limit("nc", int(content["nc"]), limits.CLASSES)
        return {index: f"class_{index}" for index in range(int(content["nc"]))}
    if not isinstance(names := content["names"], dict | list):
        raise ValueError("names must be a list, or a mapping from numbers")
    if isinstance(names, list) and int(content.get("nc") or len(names)) != len(names):
        raise ValueError(f"nc is {content['nc']}, but there are {len(names)} names")
    return {int(index): name for index, name in (names.items() if isinstance(names, dict) else enumerate(names))}


def _parse_layout(content: Record) -> RowLayout | None:
    if not content.get("kpt_shape"):
        return RowLayout() if content.get("task") in ("segment", "obb") else None
    count, dimensions = map(int, content["kpt_shape"])
    if dimensions not in (2, 3) or not 0 <= count <= limits.POINTS_PER_CLASS:
        raise ValueError("kpt_shape must be [keypoints, 2] or [keypoints, 3]")
    return RowLayout(count, dimensions)


def _build_category(content: Record, index: int, name: str, layout: RowLayout) -> Record:
    """A class with fewer kpt_names than kpt_shape declares has padded rows."""
    keypoints = content.get("kpt_names") or {}
    if isinstance(keypoints, dict):
        keypoints = keypoints.get(str(index), keypoints.get(name, make_keypoint_names(layout.keypoint_count)))
    if not isinstance(keypoints, list) or not all(isinstance(keypoint, str) for keypoint in keypoints):
        raise ValueError("kpt_names must hold lists of names")
    if len(keypoints) > layout.keypoint_count > 0:
        raise ValueError(
            f"kpt_names has {len(keypoints)} names for {name!r}, and kpt_shape {layout.keypoint_count} keypoints"
        )
    return {"id": index} | ({"keypoints": keypoints} if keypoints and layout.keypoint_count else {})


def _read_rows(path: Path) -> dict[int, np.ndarray]:
    """By line number."""
    rows = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if tokens := line.partition("#")[0].split():
            with add_error_context(f"{path}, line {line_number}"):
                rows[line_number] = np.array([parse_number(token) for token in tokens])
    return rows


def _add_object(builder: DatasetBuilder, record: Record, name: str, corners: np.ndarray, keypoints: np.ndarray) -> None:
    size = [record["width"], record["height"]]
    count = len(builder.categories[builder.add_class(name)].get("keypoints", ()))
    if keypoints[count:, 2].any():
        raise ValueError(f"it has more labeled keypoints than the {count} kpt_names of {name!r}")
    extras = {"keypoints": (keypoints[:count] * [*size, 1]).flatten().tolist()} if count else {}
    builder.add_box(record, name, (corners * size).flatten().tolist(), **extras)
