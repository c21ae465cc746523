"""Detecting the format of a label file or directory."""

import errno
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from once_d2.errors import LabelError

from ..dataset import Dataset
from .building import assign_unique_ids, read_json, read_xml
from .coco import build_coco_dataset
from .cvat import read_cvat
from .label_studio import is_label_studio, read_label_studio
from .labelme import is_labelme, read_labelme
from .paths import get_subdirectory, list_files
from .split_names import SPLITS, parse_split_name
from .splits import find_directory_split, group_by_split, select_files, select_split
from .table import read_table
from .voc import read_voc_files, read_voc_listing
from .yolo import find_description, find_nested_description, read_yolo

LABEL_SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".csv", ".tsv", ".txt")


def read_labels(
    path: str | os.PathLike, image_root: str | os.PathLike | None = None, split: str | None = None
) -> Dataset:
    """Read COCO, VOC, YOLO, CVAT, Label Studio, LabelMe or CSV labels, from a file or a directory.

    Args:
        image_root: where the images are, if not where the format usually has them.
        split: for a dataset that has splits: "train" (or else trainval), "val" (or else test), "test", "trainval" or
            "all". By default all its images. The result's `split` is the one that was read.
    """
    path, root = Path(path), Path(image_root) if image_root else None
    requested = parse_split_name(split or "")
    if not requested and split not in (None, "all"):
        raise LabelError(f"split must be all or one of {', '.join(SPLITS)}, got {split!r}.")
    for required_path in (path, root):
        if required_path and not required_path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(required_path))
    return _read_directory(path, root, requested) if path.is_dir() else _read_file(path, root, requested)


def describe_split(dataset: Dataset) -> str:
    count = len(dataset.records)
    images = f"{count} image{'' if count == 1 else 's'}"
    return f"{dataset.name}: {f'split {dataset.split}' if dataset.split else 'whole dataset'}, {images}"


def _read_file(path: Path, root: Path | None, split: str | None) -> Dataset:
    match path.suffix.lower():
        case ".json":
            content = read_json(path)
            if is_labelme(content):
                return read_labelme(path, [path], root)
            return (read_label_studio if is_label_studio(content) else build_coco_dataset)(content, path, root)
        case ".xml":
            element = read_xml(path)
            is_cvat = element.tag == "annotations"
            return read_cvat(element, path, root, split) if is_cvat else read_voc_files(path, [path], root)
        case ".yaml" | ".yml":
            return read_yolo(path, path, root, split)
        case ".csv" | ".tsv":
            return read_table(path, root, split)
        case ".txt" if path.absolute().parent.parent.name.lower() == "imagesets":
            return read_voc_listing(path, root)
    raise LabelError(f"{path} is not a label file: expected .json, .xml, data.yaml, .csv, or a directory of labels.")


def _read_directory(directory: Path, root: Path | None, split: str | None) -> Dataset:
    xml_files = list_files(get_subdirectory(directory, "annotations"), [".xml"]) or list_files(directory, [".xml"])
    if description := find_description(directory):
        if xml_files:
            raise LabelError(f"{directory} has both YOLO and XML labels. Name {description} or {xml_files[0].parent}.")
        return read_yolo(directory, description, root, split)
    if xml_files and read_xml(xml_files[0]).tag == "annotations":
        return _read_split_files(directory, xml_files, root, split)
    if xml_files:
        split, xml_files = select_files(directory, xml_files, split)
        return replace(read_voc_files(directory, xml_files, root), split=split)
    files = list_files(directory, [".json", ".csv", ".tsv"])
    json_files = [file for file in files if file.suffix.lower() == ".json"]
    if json_files and is_labelme(read_json(json_files[0])):
        split, json_files = select_files(directory, json_files, split)
        return replace(read_labelme(directory, json_files, root), split=split)
    if files:
        return _read_split_files(directory, files, root, split)
    if description := find_nested_description(directory, split):
        return read_yolo(directory, description, root, split)
    raise LabelError(f"{directory} holds no labels in a known format. YOLO's need a data.yaml or classes.txt.")


def _read_split_files(directory: Path, files: Sequence[Path], root: Path | None, requested: str | None) -> Dataset:
    """Read formats that have one file for a whole split, which its directory or its own name denotes."""
    splits = group_by_split((find_directory_split(file, directory) or file.stem, file) for file in files)
    if len(files) > 1 and (None in splits or len(splits) < len(files)):
        raise LabelError(f"{directory} holds several label files, such as {files[0]} and {files[1]}. Name one.")
    split, files = select_split(directory, splits, requested)
    parts = [_read_file(file, root, None if split else requested) for file in files]
    dataset = parts[0] if len(parts) == 1 else Dataset.concatenate(parts)
    assign_unique_ids(dataset.records)
    return replace(dataset, split=split or dataset.split)
