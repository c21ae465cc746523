"""`once classes`"""

import argparse
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from once_d2.codes.class_file import lock_class_file, read_class_file, write_class_file
from once_d2.codes.fingerprint import merge_fingerprints
from once_d2.codes.records import ClassRecord, rename_key, resolve_name
from once_d2.errors import ClassFileError, LabelError
from once_d2.utils.files import check_output_file

from . import common


def run(args: argparse.Namespace) -> None:
    path = common.get_class_file_path(args)
    if args.merge or args.rename or args.remove or args.keep or args.remove_example:
        check_output_file(path)
        with lock_class_file(path):
            records = _edit_class_file(args)
    else:
        records, _ = read_class_file(path)
    if args.examples is not None:
        _print_examples(args.examples, _get_record(records, args.examples, path))
        return
    rows = [(name, record.examples, record.source, len(record.point_names) or "") for name, record in records.items()]
    common.print_table(rows, ["class", "examples", "source", "points"])


def _get_record(records: Mapping[str, ClassRecord], name: str, path: Path) -> ClassRecord:
    if not (record := records.get(resolve_name(name, records))):
        raise LabelError(f"{path} has no class {name!r}.")
    return record


def _print_examples(name: str, record: ClassRecord) -> None:
    rows = [
        (example.image or "(in memory)", index, example.kind, ",".join(f"{value:g}" for value in example.box or ()))
        for index, example in enumerate(record.stored_examples)
    ]
    common.print_table(rows, ["image", "index", "kind", "box"])
    if count := record.examples - sum(example.kind == "positive" for example in record.stored_examples):
        print(f"{name!r} has {count} more positive examples in a summary. They cannot be listed or removed.")


def _remove_examples(
    records: Mapping[str, ClassRecord], requests: list[list[str]], path: Path
) -> dict[str, ClassRecord]:
    """Each request is a name and indices. All indices refer to the listing before any removal."""
    indices: dict[str, set[int]] = defaultdict(set)
    for name, *texts in requests:
        if not texts or not all(text.isdecimal() for text in texts):
            raise LabelError(f"--remove-example takes a class name and then indices, got {[name, *texts]}.")
        indices[resolve_name(name, records)].update(map(int, texts))
    return {name: _get_record(records, name, path).remove_examples(removed, name) for name, removed in indices.items()}


def _edit_class_file(args: argparse.Namespace) -> dict[str, ClassRecord]:
    path = common.get_class_file_path(args)
    first_path, *other_paths = [path, *args.merge] if path.exists() or not args.merge else args.merge
    records, fingerprint = read_class_file(first_path)
    for other_path in other_paths:
        added, other_fingerprint = read_class_file(other_path)
        try:
            fingerprint = merge_fingerprints(fingerprint, other_fingerprint)
        except ClassFileError as error:
            raise ClassFileError(f"Cannot merge {other_path} with {first_path}: {error}.") from error
        if conflicts := [name for name, record in added.items() if records.get(name, record) != record]:
            raise ClassFileError(
                f"{other_path} has other examples of {conflicts}. Rename or remove them in one file first."
            )
        records |= added
    for old, new in args.rename:
        records = rename_key(records, old, new)
    records |= _remove_examples(records, args.remove_example, path)
    removed, kept = ([resolve_name(name, records) for name in names] for names in (args.remove, args.keep))
    if unknown := [name for name in (*removed, *kept) if name not in records]:
        raise LabelError(f"{path} has no class {', '.join(map(repr, unknown))}.")
    remaining = set(kept or records) - set(removed)
    records = {name: record for name, record in records.items() if name in remaining}
    if args.examples is not None:
        _get_record(records, args.examples, path)  # An error must leave the file as it was.
    write_class_file(path, records, fingerprint)
    return records
