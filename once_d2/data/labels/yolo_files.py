"""Pairing a YOLO dataset's images with their text files, for one split."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from once_d2.errors import LabelError

from ..dataset import Record
from ..image_files import IMAGE_SUFFIXES
from .building import add_error_context, read_listing
from .paths import ImageFinder, PathIndex, list_files, replace_directory
from .split_names import parse_split_name
from .splits import find_directory_split, find_listings, group_by_split, match_listing, select_files, select_split

Pairs = dict[Path, Path | None]  # Each image's text file.

_STARTS_WITH_ROW = re.compile(rb"^(\xef\xbb\xbf)?[ \t]*(-?[\d.]+(e-?\d+)?[ \t,]+){4}-?[\d.]", re.MULTILINE)


def find_pairs(
    source: Path, description: Path, content: Record, image_root: Path | None, requested: str | None
) -> tuple[str | None, Pairs]:
    """Return the split that serves `requested`, and its files. `content` is that of the file `description`."""
    root = source if source.is_dir() else source.parent
    with add_error_context(description):
        declared = _find_declared_splits(content, root, image_root) if root == description.parent else {}
    if declared:
        split, entries = select_split(description, declared, requested)
        if len(declared) > 1 and all(each == entries for each in declared.values()):
            split = None
    elif requested and (listings := find_listings(root)):
        split, entries = select_split(root, group_by_split((path.stem, path) for path in listings), requested)
    else:
        return _pair_directory(root, description, image_root, requested)
    pairs: Pairs = {}
    for entry in dict.fromkeys(entries):
        if entry.is_file():
            pairs |= _pair_listing(entry, root, description, image_root)
            continue
        label_directory = replace_directory(entry, "images", "labels")
        if not entry.is_dir() and not (image_root and label_directory.is_dir()):
            raise LabelError(f"{description}: the images {entry} do not exist. Give their directory as --image-root.")
        labels = _list_labels([label_directory, entry], description)
        pairs |= _pair_files(labels, image_root or entry, image_root is not None, split)
    return split, pairs


def _find_declared_splits(content: Record, root: Path, image_root: Path | None) -> dict[str | None, list[Path]]:
    """The directories and listings of each split in data.yaml."""
    entries = []
    for key, value in content.items():
        if not (split := parse_split_name(key)) or value in ("", "null", "~", "None"):
            continue
        for entry in [value] if isinstance(value, str) else value:
            parts = Path(entry.replace("\\", "/")).parts
            # Roboflow writes ../train/images for a directory beside the file, and paths may be another machine's.
            candidates = [Path(root, content["path"], *parts)] if content.get("path") else []
            candidates += [Path(root, *parts[1:])] if parts[:1] == ("..",) else []
            candidates += [Path(root, *parts)]
            if os.path.isabs(entry) or entry[1:2] == ":":
                candidates += [Path(root, *parts[start:]) for start in range(1, len(parts))]
            existing = (
                path
                for path in candidates
                if path.exists() or (image_root and replace_directory(path, "images", "labels").exists())
            )
            # Exports name a test split whether or not they have one.
            if (resolved := next(existing, None)) or split != "test":
                entries.append((key, resolved or candidates[0]))
    return group_by_split(entries)


def _pair_directory(
    root: Path, description: Path, image_root: Path | None, requested: str | None
) -> tuple[str | None, Pairs]:
    labels = _list_labels([root, replace_directory(root, "images", "labels")], description)
    if image_root:
        labels = [label for label in labels if not label.stat().st_size or _has_rows(label)] or labels
        split, labels = select_files(root, labels, requested)
        return split, _pair_files(labels, image_root, True, split)
    directory = replace_directory(root, "labels", "images")
    split, images = select_files(root, list_files(directory, IMAGE_SUFFIXES), requested, directory)
    labels = [label for label in labels if not split or find_directory_split(label, root) == split]
    return split, dict.fromkeys(images) | _match_labels(labels, PathIndex(images, is_exact=True))


def _pair_listing(listing: Path, root: Path, description: Path, image_root: Path | None) -> Pairs:
    finder, directories = ImageFinder(), [image_root] if image_root else [listing.parent, root]
    with add_error_context(listing):
        resolved = [finder.find(line, directories) for line in read_listing(listing)]
    images = list(filter(None, resolved))
    if None in resolved:  # The lines are relative to another directory, or are only stems.
        images = match_listing(listing, list_files(image_root or root, IMAGE_SUFFIXES))
    parents = {image.parent for image in images}
    directories = [root] if image_root else [*parents, *(replace_directory(p, "images", "labels") for p in parents)]
    labels = [label for label in _list_labels(directories, description) if label != listing]
    index = PathIndex(labels, is_exact=not image_root)
    with add_error_context(listing):
        return {image: index.find(os.path.abspath(image)) for image in images}


def _pair_files(labels: Sequence[Path], directory: Path, is_image_root: bool, split: str | None) -> Pairs:
    images = list_files(directory, IMAGE_SUFFIXES)
    pairs = _match_labels(labels, PathIndex(images, is_exact=not is_image_root))
    if is_image_root and split:  # An image with no text file belongs to the split only if its directory says so.
        parent = directory.absolute().parent
        images = [image for image in images if image in pairs or find_directory_split(image, parent) == split]
    return dict.fromkeys(images) | pairs


def _match_labels(labels: Sequence[Path], images: PathIndex) -> Pairs:
    pairs: Pairs = {}
    for label in labels:
        with add_error_context(label):
            if (image := images.find(os.path.abspath(label))) in pairs:
                raise ValueError(f"it and {pairs[image]} both label {image}")
            if image:
                pairs[image] = label
            elif _has_rows(label):
                raise ValueError("it has no image. Restore the image, remove this file, or give --image-root")
    return pairs


def _list_labels(directories: Sequence[Path], description: Path) -> list[Path]:
    paths = {os.path.abspath(path): path for each in directories for path in list_files(each, [".txt"])}
    paths.pop(os.path.abspath(description), None)
    return sorted(paths.values())


def _has_rows(path: Path) -> bool:
    """Tells a label file from a README, a listing or a list of classes."""
    with open(path, "rb") as file:
        return bool(_STARTS_WITH_ROW.search(file.read(4096).replace(b"\0", b"").lstrip(b"\xff\xfe")))
