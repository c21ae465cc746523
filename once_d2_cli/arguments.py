"""Every subcommand's arguments."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

DEFAULT_CLASS_FILE = Path("classes.safetensors")

_LABELS = "COCO, VOC, YOLO, CVAT, Label Studio, LabelMe or CSV labels, as a file or a folder"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")


def build_parser() -> ArgumentParser:
    parser = _Parser(prog="once", description="Find objects from a few example boxes, with no training.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    labeling_commands = (_serve, _export_labels, _import_labels)
    for add_arguments in (_demo, _enroll, _detect, _classes, _evaluate, _adapt, _export, *labeling_commands):
        name, purpose = add_arguments.__name__.removeprefix("_").replace("_", "-"), add_arguments.__doc__
        add_arguments(commands.add_parser(name, help=purpose, description=purpose))
    return parser


def _demo(parser: ArgumentParser) -> None:
    """Enrol "coin" from three boxes on a photograph, and find the other coins."""
    _output(parser, "output/demo.png", "a picture")
    _model(parser)


def _enroll(parser: ArgumentParser) -> None:
    """Add classes to a class file, or more examples or corrections to known ones."""
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("labels", nargs="?", type=Path, help=f"{_LABELS}; all their classes are enrolled")
    what.add_argument("--name", help="one class, whose boxes are given with --example")
    for option, meaning in [("--example", "its boxes"), ("--negative", "boxes round things that are not the class")]:
        parser.add_argument(
            option,
            nargs="+",
            action="append",
            default=[],
            metavar=("IMAGE", "X0,Y0,X1,Y1"),
            help=f"an image and {meaning}, in pixels; repeat for more images",
        )
    for option, meaning in [
        ("--background", "images or folders without the class; what it would find there is suppressed"),
        ("--unlabelled", "images or folders that show its surroundings, and may show it too"),
    ]:
        parser.add_argument(option, nargs="+", action="extend", default=[], metavar="PATH", help=meaning)
    _class_file(parser)
    _add_split(parser, "train")
    _shots(parser)
    _source(parser)
    _model(parser)


def _detect(parser: ArgumentParser) -> None:
    """Find, count, track and outline the enrolled classes in images and videos."""
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="PATH", help="images, videos, folders of them, or one label file"
    )
    _output(parser, "output/detect", "a folder")
    parser.add_argument("--threshold", type=float, help="the least score, from 0 to 1 (default: the model's)")
    parser.add_argument(
        "--labels",
        choices=["separate", "merged", "best"],
        default="best",
        help="a box for each label of an object, or one with all its labels, or with the best (default: %(default)s)",
    )
    parser.add_argument(
        "--format",
        choices=["coco", "yolo", "yolo-seg", "yolo-obb", "voc", "csv", "mot"],
        help="also write labels: for images into a new subdirectory of this name, for videos as coco or mot",
    )
    parser.add_argument(
        "--masks", action="store_true", help="add masks, areas and rotated boxes; yolo-seg and yolo-obb imply this"
    )
    parser.add_argument("--heatmaps", action="store_true", help="also draw the heatmaps of each instance's landmarks")
    parser.add_argument("--no-pictures", action="store_true", help="write no annotated pictures or videos")
    _image_root(parser)
    _add_split(parser, "val")
    _class_file(parser, base_classes=True)
    _model(parser)
    _add_video_options(parser)


def _add_video_options(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument_group("videos").add_argument
    add_argument("--stride", type=_parse_count, default=1, metavar="N", help="search one frame in N (default: 1)")
    add_argument(
        "--line",
        type=_parse_line,
        metavar="X0,Y0,X1,Y1",
        help="count crossings of this segment, in pixels; if it runs from top to bottom, forward is rightward",
    )
    add_argument(
        "--max-lost-seconds",
        type=_parse_seconds,
        default=1.5,
        metavar="S",
        help="how long an undetected object keeps its track id (default: %(default)s)",
    )
    add_argument(
        "--min-frames",
        type=_parse_count,
        default=3,
        metavar="N",
        help="count an object once it is detected in N searched frames (default: %(default)s)",
    )
    add_argument("--no-track", dest="track", action="store_false", help="count each frame separately, without ids")


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected an integer of at least 1, got {text!r}")
    return int(text)


def _parse_seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"expected a finite number of at least 0, got {text!r}")


def _parse_line(text: str) -> list[float]:
    with suppress(ValueError):
        if len(coordinates := [float(value) for value in text.split(",")]) == 4:
            return coordinates
    raise ArgumentTypeError(f"expected X0,Y0,X1,Y1 in pixels, got {text!r}")


def _classes(parser: ArgumentParser) -> None:
    """List a class file's classes, after merging, renaming and removing any, in that order."""
    _class_file(parser)
    parser.add_argument("--merge", nargs="+", type=Path, default=[], metavar="FILE", help="add these files' classes")
    parser.add_argument("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"))
    parser.add_argument("--remove", nargs="+", default=[], metavar="NAME", help="delete these classes")
    parser.add_argument("--keep", nargs="+", default=[], metavar="NAME", help="delete all but these")
    parser.add_argument("--examples", metavar="NAME", help="list this class's examples and negatives instead")
    parser.add_argument(
        "--remove-example",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "INDEX"),
        help="undo the enrollment of these examples, by the indices that --examples lists",
    )


def _evaluate(parser: ArgumentParser) -> None:
    """Measure COCO AP and AR on labelled images."""
    parser.add_argument("labels", type=Path, help=f"the test set: {_LABELS}")
    parser.add_argument("--support", type=Path, metavar="LABELS", help="enrol from these labels, not a class file")
    parser.add_argument("--allow-overlap", action="store_true", help="evaluate even on images that were enrolled")
    _add_split(parser, "val")
    _output(parser, "output/evaluate", "a folder")
    _class_file(parser, base_classes=True)
    _shots(parser)
    _source(parser)
    _model(parser)


def _adapt(parser: ArgumentParser) -> None:
    """Fit the model to unfamiliar images in a few minutes, and save it as a new one."""
    parser.add_argument("labels", type=Path, help=f"{_LABELS}; not every object needs a box")
    _output(parser, "output/adapted", "a new folder")
    parser.add_argument("--steps", type=int, help="default: 4 for each box, up to 400")
    _add_split(parser, "train")
    _shots(parser)
    _model(parser)


def _export(parser: ArgumentParser) -> None:
    """Write the model as ONNX, and the classes as its inputs, for use without PyTorch."""
    _output(parser, "output/export", "a folder")
    _class_file(parser, base_classes=True)
    _model(parser, device=False)


def _serve(parser: ArgumentParser) -> None:
    """Label a directory of images in the browser. Other programs can use its HTTP API."""
    parser.add_argument("directory", nargs="?", type=Path, help="of images (default: an empty one, deleted on exit)")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs a token (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one (default: %(default)s)")
    _add_session_arguments(parser)


def _export_labels(parser: ArgumentParser) -> None:
    """Write the annotations made with `once serve` as a dataset, with images and a train/val split."""
    parser.add_argument("directory", type=Path, help="of images, as given to `once serve`")
    parser.add_argument(
        "--format",
        choices=["coco", "yolo", "voc", "coco-seg", "yolo-seg", "yolo-obb"],
        default="coco",
        help="the last three segment each box (default: %(default)s)",
    )
    _output(parser, "output/dataset", "a new directory")
    parser.add_argument("--val-fraction", type=float, default=0.2, help="of the reviewed images (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the split (default: %(default)s)")
    parser.add_argument("--include-unreviewed", action="store_true", help="also those images, with their detections")
    _add_session_arguments(parser)


def _import_labels(parser: ArgumentParser) -> None:
    """Add existing labels to a directory's annotations, to continue them with `once serve`."""
    parser.add_argument("directory", type=Path, help="of images, as given to `once serve`")
    parser.add_argument("labels", type=Path, help=_LABELS)
    parser.add_argument("--unreviewed", action="store_true", help="the labels are incomplete: keep proposing boxes")
    _image_root(parser)
    _add_split(parser, "all")
    _add_annotation_store(parser)


def _add_annotation_store(parser: ArgumentParser) -> None:
    description = "the annotation store (default: once-annotations.sqlite in the directory)"
    parser.add_argument("--annotations", type=Path, metavar="FILE", help=description)


def _add_session_arguments(parser: ArgumentParser) -> None:
    _add_annotation_store(parser)
    description = "the limit of the feature cache on disk (default: %(default)s)"
    parser.add_argument("--cache-size", type=float, default=4, metavar="GB", help=description)
    _class_file(parser)
    _model(parser)


def _output(parser: ArgumentParser, default: str, kind: str) -> None:
    parser.add_argument("--output", type=Path, default=Path(default), help=f"{kind} (default: %(default)s)")


def _model(parser: ArgumentParser, device: bool = True) -> None:
    parser.add_argument("--model", help="a model zoo name or a training run's directory (default: the zoo's default)")
    if device:
        parser.add_argument("--device", help="default: cuda if there is one, else cpu")


def _class_file(parser: ArgumentParser, base_classes: bool = False) -> None:
    parser.add_argument("--classes", type=Path, metavar="FILE", help=f"the class file (default: {DEFAULT_CLASS_FILE})")
    if base_classes:
        parser.add_argument("--base-classes", action="store_true", help="also those that the model was trained on")


def _shots(parser: ArgumentParser) -> None:
    parser.add_argument("--shots", type=int, metavar="K", help="use at most K boxes a class (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="which K boxes (default: %(default)s)")
    _image_root(parser)


def _add_split(parser: ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--split",
        choices=["train", "val", "test", "trainval", "all"],
        default=default,
        help="if the labels have splits; train falls back to trainval, and val to test (default: %(default)s)",
    )


def _image_root(parser: ArgumentParser) -> None:
    parser.add_argument("--image-root", type=Path, metavar="FOLDER", help="if the images are not beside their labels")


def _source(parser: ArgumentParser) -> None:
    parser.add_argument("--source", help="how codes are made, such as ridge (default: the model's own way)")
