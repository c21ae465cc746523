"""counts.csv: how many objects of each class are in each image or video."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from once_d2.data.labels.table import escape_formulas
from once_d2.utils.files import open_atomic

COLUMNS = ("file", "frame", "class", "count")
CROSSING_COLUMNS = ("forward", "backward")


@dataclass(frozen=True)
class Counts:
    """Each mapping is by class name, and may omit zeros."""

    path: Path
    frame: int | None  # A page or an untracked frame. None for a single image, or for a whole tracked video.
    objects: Mapping[str, int]
    crossings: Mapping[str, tuple[int, int]] | None = None  # Forward and backward, if there is a counting line.


def write_counts(entries: Sequence[Counts], class_names: Sequence[str], path: Path) -> None:
    """Write one row for each entry and class atomically. The byte-order mark makes Excel read UTF-8."""
    has_crossings = any(entry.crossings is not None for entry in entries)
    escaped_names = {name: escape_formulas(name) for name in class_names}
    with (
        open_atomic(path) as temporary_path,
        open(temporary_path, "w", encoding="utf-8-sig", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(COLUMNS + CROSSING_COLUMNS * has_crossings)
        for entry in entries:
            file_name = escape_formulas(str(entry.path))
            for name, escaped_name in escaped_names.items():
                crossings = ("", "") if entry.crossings is None else entry.crossings.get(name, (0, 0))
                row = file_name, entry.frame, escaped_name, entry.objects.get(name, 0)
                writer.writerow(row + crossings * has_crossings)
