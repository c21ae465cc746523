#!/usr/bin/env python
"""Label images with an ensemble of public detectors, and write the fused boxes as model-labeled COCO JSON."""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from once_d2 import configure_process
from once_d2.annotation.concepts import ConceptClassifier
from once_d2.annotation.detectors import load_labeler
from once_d2.annotation.pipeline import Annotator
from once_d2.annotation.quality import format_quality_table
from once_d2.annotation.vocabulary import Vocabulary
from once_d2.data import read_labels
from once_d2.data.image_files import find_images
from once_d2.errors import ImageError
from once_d2.utils.files import write_atomically


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("inputs", nargs="*", type=Path, metavar="PATH", help="images, or directories to search for them")
    add("--truth", type=Path, metavar="LABELS", help="instead, label this COCO file's images and compare with it")
    add("--output", type=Path, required=True, metavar="FILE", help="a file that does not exist yet")
    add("--vocabulary", type=Path, metavar="FILE", help="the classes and their other names; if not given, COCO's")
    add(
        "--detectors",
        nargs="+",
        default=["facebook/detr-resnet-50", "google/owlvit-base-patch32"],
        help="DETR or OWL-ViT",
    )
    add("--classifier", default="resnet50.a1_in1k", help="an ImageNet-1k model of timm's")
    add("--threshold", type=float, default=0.35, help="the minimum merged score of a label")
    args = parser.parse_args()
    if bool(args.inputs) == bool(args.truth):
        parser.error("give either images or --truth")
    if not 0 <= args.threshold <= 1:
        parser.error("--threshold must be from 0 to 1")
    return args


def main(args: argparse.Namespace) -> None:
    if args.output.exists():  # It may be someone's own labels.
        raise FileExistsError(f"{args.output} exists already.")
    vocabulary = Vocabulary.from_file(args.vocabulary) if args.vocabulary else Vocabulary.from_coco()
    ground_truth = read_labels(args.truth) if args.truth else None
    paths = [Path(record["file_name"]) for record in ground_truth.records] if ground_truth else find_images(args.inputs)
    if find_spec("transformers") is None:
        raise ValueError("The detectors need the annotate extra: pip install --editable '.[annotate]'")
    labelers = [load_labeler(name, vocabulary) for name in args.detectors]
    annotator = Annotator(
        vocabulary.class_names, labelers, ConceptClassifier(args.classifier, vocabulary), args.threshold
    )

    results = []
    for path in tqdm(paths, "Labeling", unit="image", disable=None):
        try:
            results.append(annotator(path))
        except ImageError as error:
            print(error, file=sys.stderr)
    coco = annotator.convert_to_coco(results, args.output.parent)
    write_atomically(args.output, json.dumps(coco).encode())
    counts = len(coco["annotations"]), len(coco["images"]), len(coco["info"]["rejected"])
    print("Saved {} boxes in {} images, and rejected {} images.".format(*counts))
    if len(results) < len(paths):
        raise ImageError(f"{len(paths) - len(results)} of {len(paths)} images could not be read.")
    if ground_truth:
        print(format_quality_table(annotator, results, ground_truth))


if __name__ == "__main__":
    configure_process()
    try:
        main(parse_arguments())
    except (ValueError, OSError) as error:
        sys.exit(f"annotate.py: {error}")
