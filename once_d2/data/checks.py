"""Detecting overlap between test images and the images that a model learned from."""

import hashlib
import os
from collections.abc import Mapping, Set

from once_d2.errors import LabelError

from .dataset import Dataset, load_record_image
from .examples import compute_image_digest


def check_disjoint(dataset: Dataset, test: Dataset, role: str = "support") -> None:
    """Raise a LabelError if `dataset` has an image of `test`, or a copy of one. `role` names `dataset`'s use."""
    dataset_sizes, test_sizes = _get_file_sizes(dataset), _get_file_sizes(test)
    common_sizes = set(dataset_sizes.values()) & set(test_sizes.values())  # Only these files need to be read.
    digests = {_hash_file(path) for path, size in test_sizes.items() if size in common_sizes}
    duplicates = sorted(
        path for path, size in dataset_sizes.items() if size in common_sizes and _hash_file(path) in digests
    )
    if duplicates:
        raise LabelError(
            f"{dataset.name} and {test.name}: {len(duplicates)} {role} images are test images too, "
            f"such as {duplicates[0]}. Remove them from one set, or give --allow-overlap to accept an inflated result."
        )


def check_not_enrolled(digests: Mapping[str, Set[str]], test: Dataset) -> None:
    """Raise a LabelError if `test` has an image that a class was enrolled from. `digests` are by class name."""
    scored = {name: digests[name] for name in sorted(test.get_annotated_classes()) if digests.get(name)}
    for record in test.records if scored else ():
        digest = compute_image_digest(load_record_image(record))
        if name := next((name for name, class_digests in scored.items() if digest in class_digests), None):
            raise LabelError(
                f"{test.name}: the class {name!r} was enrolled from the test image {record['file_name']}. "
                "Remove it from one of the two, or give --allow-overlap to accept an inflated result."
            )


def _get_file_sizes(dataset: Dataset) -> dict[str, int]:
    return {record["file_name"]: os.path.getsize(record["file_name"]) for record in dataset.records}


def _hash_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
