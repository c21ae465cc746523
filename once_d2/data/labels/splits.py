"""Resolving a dataset's splits, for every format.

A split is declared by the labels (a data.yaml key, a CVAT subset, a CSV column), by a listing, or by a directory name.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from once_d2.errors import LabelError

from ..image_files import IMAGE_SUFFIXES
from .building import add_error_context, read_listing
from .paths import LAYOUT_DIRECTORIES, PathIndex, get_parent_directory, list_files
from .split_names import parse_split_name


def select_split[Item](
    source: Path, splits: Mapping[str | None, Sequence[Item]], requested: str | None
) -> tuple[str | None, list[Item]]:
    """Return the split that serves `requested`, and its items. The key None holds the items that are in no split.

    The returned name is None, with every item, if `requested` is None or `source` has no splits.
    """
    names = [name for name in splits if name]
    if requested is None or not names:
        return None, [item for items in splits.values() for item in items]
    candidates = {
        "train": ["train", "trainval"],
        "val": ["val", "test"] if "train" in names or "trainval" not in names else ["test", "val"],
    }.get(requested, [requested])
    if name := next((name for name in candidates if name in names), None):
        return name, list(splits[name])
    raise LabelError(
        f"{source} has no {' or '.join(candidates)} split, only {' and '.join(names)}. "
        "Add one, or choose the images with --split."
    )


def group_by_split[Item](items: Iterable[tuple[str | None, Item]]) -> dict[str | None, list[Item]]:
    """Group (name, item) pairs by the split that the name denotes, if any."""
    splits = defaultdict(list)
    for name, item in items:
        splits[parse_split_name(name or "")].append(item)
    return dict(splits)


def find_directory_split(path: Path, root: Path) -> str | None:
    """Return the split of the outermost directory between `root` and `path` that is named after one."""
    parts = Path(os.path.relpath(path, root)).parent.parts
    return next(filter(None, map(parse_split_name, parts)), None)


def select_files(
    directory: Path, files: Sequence[Path], requested: str | None, root: Path | None = None
) -> tuple[str | None, list[Path]]:
    """`select_split` for `files`, one for each image, that are under `root` (by default `directory`)."""
    if requested and (listings := find_listings(directory)):
        name, selected = select_split(directory, group_by_split((path.stem, path) for path in listings), requested)
        return name, [file for listing in selected for file in match_listing(listing, files)]
    splits = group_by_split((find_directory_split(file, root or directory), file) for file in files)
    if set(splits) == {"train", None}:  # Among directories that are not splits, "train" is a class.
        return None, list(files)
    return select_split(directory, splits, requested)


def find_listings(directory: Path) -> list[Path]:
    """Find the text files that list a split's images: VOC's in ImageSets, or else Darknet's at the top level."""
    if directory.absolute().name.lower() in LAYOUT_DIRECTORIES:
        directory = get_parent_directory(directory)
        paths = [path for entry in directory.iterdir() if _is_image_sets(entry) for path in list_files(entry, [".txt"])]
    else:
        paths = list_files(directory, [".txt"])
    paths = [
        path
        for path in sorted({*paths, *directory.glob("*.txt")})
        if parse_split_name(path.stem) and path.stat().st_size
    ]
    if image_sets := [path for path in paths if _find_voc_root(path)]:
        return image_sets
    # test.txt beside test.jpg is that image's label file.
    stems = {path.stem.lower() for path in directory.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES}
    return [path for path in paths if path.parent == directory and path.stem.lower() not in stems]


def match_listing(listing: Path, files: Sequence[Path]) -> list[Path]:
    """Return those of `files` that `listing` names. In a VOC class's listing, -1 marks images without the class."""
    root = _find_voc_root(listing)
    index = PathIndex(file for file in files if not root or Path(os.path.abspath(file)).is_relative_to(root))
    matches = []
    for line in read_listing(listing):
        name, *flag = line.rsplit(maxsplit=1)
        with add_error_context(listing):
            if not (match := index.find(line)) and flag == ["-1"]:
                continue
            if not (match := match or (index.find(name) if flag in (["0"], ["1"]) else None)):
                raise ValueError(f"it lists {line!r}, and the dataset has no such file")
        matches.append(match)
    return list(dict.fromkeys(matches))


def _is_image_sets(path: Path) -> bool:
    return path.name.lower() == "imagesets"


def _find_voc_root(listing: Path) -> Path | None:
    parent = Path(os.path.abspath(listing)).parent
    image_sets = parent.parent if parent.name.lower() == "main" else parent
    return image_sets.parent if _is_image_sets(image_sets) else None
