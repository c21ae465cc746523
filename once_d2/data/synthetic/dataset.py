"""Generating the domains in parallel, caching them on disk, and reading them as detectron2 records."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from detectron2.structures import BoxMode
from filelock import FileLock

from once_d2.utils.files import open_atomic

from ..dataset import Dataset, Record
from ..datasets.generated import create_cache_directory
from .canvas import IMAGE_SIZE
from .domains import IMAGES_PER_DOMAIN, generate_domain, get_family_name

DOMAIN_COUNT = 1500
_JPEG_QUALITIES = range(50, 96)


def read_synthetic_dataset(domain_count: int = DOMAIN_COUNT) -> Dataset:
    """Domains 0 to `domain_count` - 1, generated on first use. Each record's "domain" is its domain's index."""
    source_files = sorted(Path(__file__).parent.rglob("*.py"))
    directory = create_cache_directory(f"synthetic_{domain_count}", source_files)
    labels_path = directory / "labels.npz"
    with FileLock(directory / "lock"):
        if not labels_path.exists():
            _write_dataset(labels_path, domain_count)
    with np.load(labels_path) as archive:
        return _build_dataset(directory, archive["objects"], domain_count)


def _write_dataset(labels_path: Path, domain_count: int) -> None:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Forked workers do not import PyTorch again, and do not need a `__main__` guard in the calling script.
    with ProcessPoolExecutor(min(core_count, domain_count), multiprocessing.get_context("fork")) as pool:
        objects = np.concatenate(list(pool.map(partial(_write_domain, labels_path.parent), range(domain_count))))
    with open_atomic(labels_path) as temporary_path:
        np.savez(temporary_path, objects=objects)


def _write_domain(directory: Path, index: int) -> np.ndarray:
    """Write the JPEG files. Returns [N, 6]: image id, label within the domain, x, y, width and height."""
    quality = _JPEG_QUALITIES[index * 17 % len(_JPEG_QUALITIES)]
    rows = []
    for image_id, (image, objects) in enumerate(generate_domain(index), index * IMAGES_PER_DOMAIN):
        image.save(directory / f"{image_id}.jpg", quality=quality)
        rows += [[image_id, label, *box] for label, box in objects]
    return np.array(rows, np.int32).reshape(-1, 6)


def _build_dataset(directory: Path, objects: np.ndarray, domain_count: int) -> Dataset:
    image_ids, labels, boxes = objects[:, 0], objects[:, 1], objects[:, 2:].astype(float)
    domains, class_counts = image_ids // IMAGES_PER_DOMAIN, np.zeros(domain_count, int)
    np.maximum.at(class_counts, domains, labels + 1)
    category_ids = (class_counts.cumsum() - class_counts)[domains] + labels
    class_names = [
        f"{get_family_name(domain)} {domain}.{label}"
        for domain, class_count in enumerate(class_counts)
        for label in range(class_count)
    ]
    records: list[Record] = [
        {
            "file_name": f"{directory}{os.sep}{image_id}.jpg",
            "image_id": image_id,
            "width": IMAGE_SIZE,
            "height": IMAGE_SIZE,
            "domain": image_id // IMAGES_PER_DOMAIN,
            "annotations": [],
        }
        for image_id in range(domain_count * IMAGES_PER_DOMAIN)
    ]
    box_mode = BoxMode.XYWH_ABS
    for image_id, category_id, box in zip(image_ids.tolist(), category_ids.tolist(), boxes.tolist(), strict=True):
        records[image_id]["annotations"].append(
            {"bbox": box, "bbox_mode": box_mode, "category_id": category_id, "iscrowd": 0, "area": box[2] * box[3]}
        )
    return Dataset("synthetic domains", records, class_names)
