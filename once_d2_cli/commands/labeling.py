"""What the subcommands that use an annotation store share."""

import argparse
import math
from pathlib import Path

from once_d2.detector import Detector
from once_d2.utils.cache import get_cache_directory
from once_d2.web.detector_service import DetectorService
from once_d2.web.image_store import ImageStore
from once_d2.web.labeling.session import LabelingSession
from once_d2.web.labeling.store import STORE_FILE_NAME, AnnotationStore

from . import common


def open_stores(directory: Path, store_path: Path | None) -> tuple[ImageStore, AnnotationStore]:
    images = ImageStore(directory)
    return images, AnnotationStore(store_path or images.directory / STORE_FILE_NAME)


def open_session(args: argparse.Namespace, images: ImageStore, store: AnnotationStore) -> LabelingSession:
    """Load the model. The caller closes the session's `search`."""
    if not 0 <= args.cache_size < math.inf:
        raise ValueError(f"--cache-size must be 0 or more gigabytes, got {args.cache_size}.")
    service = DetectorService(Detector.load(args.model, device=args.device), common.get_class_file_path(args))
    return LabelingSession(service, images, store, get_cache_directory("labeling"), int(args.cache_size * 1e9))
