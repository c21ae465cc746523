"""`once import-labels`"""

import argparse

from once_d2.web.labeling.dataset_import import import_dataset

from . import common
from .labeling import open_stores


def run(args: argparse.Namespace) -> None:
    images, store = open_stores(args.directory, args.annotations)
    dataset = common.read_split(args.labels, args.image_root, args.split)
    summary = import_dataset(dataset, images, store, is_reviewed=not args.unreviewed)
    print(f"Added {summary.box_count} boxes to {store.path}")
    if summary.copied_count:
        print(f"Copied {summary.copied_count} images to {images.directory / 'uploads'}")
    if summary.crowd_count:
        print(f"Left out {summary.crowd_count} crowd or difficult boxes. Their images are not marked as reviewed.")
