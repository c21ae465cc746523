"""Functions that several subcommands use."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from tabulate import tabulate

from once_d2.data import Dataset, read_labels
from once_d2.data.labels.reading import describe_split
from once_d2.detector import Detector
from once_d2.utils.files import write_atomically
from once_d2_cli.arguments import DEFAULT_CLASS_FILE


def get_class_file_path(args: argparse.Namespace) -> Path:
    return args.classes or DEFAULT_CLASS_FILE


def check_class_file_exists(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"There is no class file {path}. Make one with `once enroll`, or use --base-classes.")


def check_positive(option: str, value: int | None) -> None:
    """Raise if the option named `option` was given a `value` below 1."""
    if value is not None and value < 1:
        raise ValueError(f"{option} must be at least 1, got {value}.")


def check_sampling_options(args: argparse.Namespace) -> None:
    """Check --shots and --image-root, before a label file of any size is read."""
    check_positive("--shots", args.shots)
    if args.image_root and not args.image_root.is_dir():
        raise NotADirectoryError(f"--image-root must be a directory, got {args.image_root}.")


def load_detector_with_classes(args: argparse.Namespace) -> Detector:
    """Load --model and the classes of --classes. With --base-classes the default class file may be absent."""
    path = get_class_file_path(args)
    if args.classes or not args.base_classes:
        check_class_file_exists(path)
    detector = Detector.load(args.model, base_classes=args.base_classes, device=args.device)
    if path.exists():
        detector.load_classes(path)
    if not detector.class_names:
        raise ValueError(f"{path} holds no class. Add one with `once enroll`.")
    return detector


def read_split(path: Path, image_root: Path | None, split: str) -> Dataset:
    """Read labels, and print which split and how many images were read."""
    dataset = read_labels(path, image_root, split)
    print(f"Using {_escape_unprintable(describe_split(dataset))}")
    return dataset


def print_table(rows: Iterable[Sequence[object]], headers: Sequence[str]) -> None:
    """The first column is users' text, which stays as it is even if it looks like a number."""
    table = [[_escape_unprintable(str(name)), *map(str, values)] for name, *values in rows]
    alignment = ["left"] + ["right"] * (len(headers) - 1)
    print(tabulate(table, headers, disable_numparse=True, colalign=alignment if table else None))


def _escape_unprintable(text: str) -> str:
    """Escape control characters, and those that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding
    return (text if text.isprintable() else repr(text)).encode(encoding, "backslashreplace").decode(encoding)


def write_json(path: Path, content: object) -> None:
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False).encode())
