"""Matching the image names in label files, which may come from another machine, to local files."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PureWindowsPath

from ..image_files import IMAGE_SUFFIXES, list_visible_files
from .split_names import parse_split_name

_IMAGE_DIRECTORIES = ("images", "jpegimages")
LAYOUT_DIRECTORIES = (*_IMAGE_DIRECTORIES, "labels", "annotations")


class ImageFinder:
    """Ignores the kind of slash, the case, and how accents are encoded, wherever that leaves one match."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def find(self, name: str, directories: Sequence[Path]) -> Path | None:
        """Search `directories` in order, and their image subdirectories. A `name` with no suffix matches any image
        type.
        """
        name = name.strip().replace("\\", "/")
        if os.path.isfile(exact := directories[0] / name):
            return exact
        parts = Path(name).parts
        # Another machine's absolute path keeps only its end.
        is_foreign = name.startswith("/") or PureWindowsPath(name).drive
        endings = [parts[start:] for start in range(1, len(parts))] if is_foreign else [parts]
        starts = [
            (directory, prefix)
            for directory in directories
            for prefix in [(), *((each,) for each in _IMAGE_DIRECTORIES)]
        ]
        matches = (self._walk(directory, (*prefix, *ending)) for ending in endings for directory, prefix in starts)
        return next((match for match in matches if match and match.is_file()), None)

    def _walk(self, path: Path, parts: Sequence[str]) -> Path | None:
        for depth, part in enumerate(parts, 1):
            is_last = depth == len(parts)
            if os.path.isfile(path / part) if is_last else os.path.isdir(path / part):
                path /= part
                continue
            matches = [
                match for match in self._list_entries(path).get(fold_name(part), ()) if match.is_file() == is_last
            ]
            if len(matches) > 1:
                raise ValueError(f"{part!r} could mean {matches[0]} or {matches[1]}")
            if not matches:
                return None
            path = matches[0]
        return path

    def _list_entries(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._listings:
            entries = self._listings[directory] = defaultdict[str, list[Path]](list)
            for entry in sorted(directory.iterdir()) if directory.is_dir() else ():
                entries[fold_name(entry.name)].append(entry)
                if entry.suffix.lower() in IMAGE_SUFFIXES:
                    entries[fold_name(entry.stem)].append(entry)
        return self._listings[directory]


class PathIndex:
    """Matches images with label files and with the lines of listings.

    The suffix, the case, the Unicode form and directories such as images/ and labels/ are disregarded. With `is_exact`
    the rest of the path must be equal; otherwise the longest common ending wins, except across splits.
    """

    def __init__(self, paths: Iterable[Path], is_exact: bool = False):
        self._is_exact = is_exact
        self._by_stem: dict[str, list[tuple[list[str], Path]]] = defaultdict(list)
        for path in paths:
            self._by_stem[fold_name(path.stem)].append((_list_directories(Path(os.path.abspath(path))), path))

    def find(self, name: str) -> Path | None:
        """Return the path that best matches `name`, or None. A tie raises a ValueError."""
        path = Path(name.replace("\\", "/"))
        stem = path.stem if path.suffix.lower() in {*IMAGE_SUFFIXES, ".txt", ".xml"} else path.name
        directories, candidates_by_rank = _list_directories(path), defaultdict(list)
        for other_directories, candidate in self._by_stem.get(fold_name(stem), ()):
            depth = next(
                (i for i, (a, b) in enumerate(zip(other_directories, directories, strict=False)) if a != b), None
            )
            is_other_split = depth is not None and all(
                parse_split_name(each[depth]) for each in (other_directories, directories)
            )
            if other_directories == directories or not (self._is_exact or is_other_split):
                common_count = min(len(other_directories), len(directories)) if depth is None else depth
                rank = common_count, candidate.name == path.name, candidate.stem == stem, -len(other_directories)
                candidates_by_rank[rank].append(candidate)
        best = candidates_by_rank[max(candidates_by_rank)] if candidates_by_rank else [None]
        if len(best) > 1:
            raise ValueError(f"{path.name!r} could mean {best[0]} or {best[1]}")
        return best[0]


def _list_directories(path: Path) -> list[str]:
    """From the innermost outwards, without LAYOUT_DIRECTORIES."""
    keys = (fold_name(part) for part in reversed(path.parent.parts))
    return ["val" if key in ("valid", "validation") else key for key in keys if key not in LAYOUT_DIRECTORIES]


def replace_directory(path: Path, old: str, new: str) -> Path:
    """Return `path` with its last component `old` replaced by `new`, if that sibling exists in any case."""
    parts = Path(os.path.abspath(path)).parts
    for index in reversed(range(1, len(parts))):
        if parts[index].lower() == old and (parent := Path(*parts[:index])).is_dir():
            sibling = get_subdirectory(parent, new)
            return path if sibling == parent else sibling.joinpath(*parts[index + 1 :])
    return path


def find_subdirectory(path: Path, source: Path) -> Path:
    """Return the directory of the label file `path` relative to `source`, without a leading Annotations."""
    parts = path.parent.relative_to(source).parts if path.parent.is_relative_to(source) else ()
    return Path(*parts[1:] if parts and parts[0].lower() == "annotations" else parts)


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """List the files with one of `suffixes` at any depth. A missing `directory` has none."""
    paths = list_visible_files(directory) if directory.is_dir() else []
    return [path for path in paths if path.suffix.lower() in suffixes]


def get_subdirectory(directory: Path, name: str) -> Path:
    """Return the child of `directory` called `name` in any case, or else `directory`."""
    return next(
        (entry for entry in sorted(directory.iterdir()) if entry.name.lower() == name and entry.is_dir()), directory
    )


def get_parent_directory(directory: Path) -> Path:
    """Unlike `Path.parent`, this also works for "." and ".."."""
    return Path(os.path.normpath(directory / ".."))


def fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
