"""`once enroll`"""

import argparse
import os

from once_d2.codes.class_file import lock_class_file
from once_d2.codes.records import resolve_name
from once_d2.detector import Detector
from once_d2.errors import LabelError
from once_d2.utils.files import check_output_file

from . import common


def run(args: argparse.Namespace) -> None:
    _check_arguments(args)
    examples, negatives = _parse_examples(args.example, "--example"), _parse_examples(args.negative, "--negative")
    dataset = common.read_split(args.labels, args.image_root, args.split) if args.labels else None
    detector = Detector.load(args.model, device=args.device)
    path = common.get_class_file_path(args)
    with lock_class_file(path):
        if path.exists():
            detector.load_classes(path)
        previous_counts = {name: record.examples for name, record in detector.get_class_records().items()}
        if dataset:
            names = detector.enroll_dataset(
                dataset,
                args.shots,
                seed=args.seed,
                source=args.source,
                background=args.background,
                unlabelled=args.unlabelled,
            )
        else:
            names = [resolve_name(args.name, previous_counts)]
            detector.enroll(
                args.name,
                examples,
                source=args.source,
                negatives=negatives,
                background=args.background,
                unlabelled=args.unlabelled,
            )
        detector.save_classes(path)
    records = detector.get_class_records()
    rows = [(name, records[name].examples - previous_counts.get(name, 0), records[name].examples) for name in names]
    common.print_table(rows, ["class", "new examples", "in all"])
    print(f"Saved to {path}")


def _check_arguments(args: argparse.Namespace) -> None:
    if args.labels and (args.example or args.negative):
        raise LabelError("--example and --negative go with --name, not with a label file.")
    if not args.labels and not (args.example or args.negative or args.background or args.unlabelled):
        raise LabelError("Give either a label file, or --name with --example IMAGE X0,Y0,X1,Y1.")
    if not args.labels and (args.shots is not None or args.image_root):
        raise LabelError("--shots and --image-root apply to a label file, not to --example.")
    common.check_sampling_options(args)
    check_output_file(common.get_class_file_path(args))
    for path in [*args.background, *args.unlabelled, *(image for image, *_ in args.example + args.negative)]:
        os.stat(path)  # Raises if it is absent.


def _parse_examples(occurrences: list[list[str]], option: str) -> list[tuple[str, list[list[float]]]]:
    """Convert each occurrence of `option`, IMAGE and one or more X0,Y0,X1,Y1, to the image's path and its boxes."""
    examples = []
    for image, *texts in occurrences:
        try:
            boxes = [[float(number) for number in text.split(",")] for text in texts]
        except ValueError:
            boxes = []
        if not boxes or any(len(box) != 4 for box in boxes):
            raise LabelError(f"{option} takes an image, then boxes written X0,Y0,X1,Y1 without spaces, got {texts}.")
        examples.append((image, boxes))
    return examples
