"""`once export-labels`"""

import argparse
import logging
from contextlib import closing

from once_d2.web.labeling.dataset_export import check_export_options, collect_labels, write_dataset

from .labeling import open_session, open_stores

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    check_export_options(args.output, args.val_fraction)
    images, store = open_stores(args.directory, args.annotations)
    if not store.path.exists():
        raise FileNotFoundError(f"There is no annotation store {store.path}. Label images with `once serve` first.")
    if args.output.resolve().is_relative_to(images.directory):
        raise ValueError(f"--output {args.output} is inside {args.directory}, where its images would be listed again.")
    if args.include_unreviewed:
        session = open_session(args, images, store)
        with closing(session.search):
            labeled = collect_labels(images, store, session)
    else:
        labeled = collect_labels(images, store)
    counts = write_dataset(labeled, args.output, args.format, args.val_fraction, args.seed)
    print(f"Wrote {counts['train']} train and {counts['val']} val images to {args.output}")
    for message in labeled.skipped:
        logger.error("Skipped %s", message)
    if labeled.skipped:
        raise ValueError(f"Images skipped: {len(labeled.skipped)}. {args.output / 'skipped.log'} lists them.")
