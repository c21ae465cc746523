"""Registering datasets in detectron2's DatasetCatalog. Files are read on first use.

A task T is a set of names: once_T_test, once_T_{K}shot_seed{S} and, optionally, once_T_train.
"""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog

from once_d2.errors import ImageError, LabelError

from .dataset import Dataset, Record
from .labels import read_labels
from .labels.reading import describe_split

logger = logging.getLogger(__name__)

_SUPPORT_FILE = re.compile(r"support_(\d+)shot_seed(\d+)\.json")


def get_split_name(task: str, split: str) -> str:
    return f"once_{task}_{split}"


def get_support_name(task: str, shots: int, seed: int) -> str:
    return get_split_name(task, f"{shots}shot_seed{seed}")


def get_concepts(names: Iterable[str]) -> list[str]:
    """Return the sorted image-level concepts of the registered datasets `names`."""
    records = (record for name in names for record in Dataset.from_catalog(name).records)
    return sorted({concept for record in records for concept in record.get("concepts", ())})


def read_available_datasets(names: Iterable[str], image_root: str | None = None) -> Iterator[Dataset]:
    """Read those of a finished run's DATASETS.TRAIN that are on this machine. A name may be the path of labels."""
    for name in names:
        with suppress(FileNotFoundError, ImageError, LabelError):
            dataset = read_labels(name, image_root, "train") if os.path.exists(name) else Dataset.from_catalog(name)
            yield dataset.with_records([record for record in dataset.records if os.path.exists(record["file_name"])])


def register_dataset(name: str, read: Callable[[], Dataset], class_names: Sequence[str] | None = None) -> None:
    """Register the result of `read`. `class_names` fixes its classes, and makes its metadata available unread."""
    if class_names is not None:
        MetadataCatalog.get(name).set(thing_classes=list(class_names))

    def load_records() -> list[Record]:
        try:
            dataset = read()
        except FileNotFoundError as error:
            if error.filename is None:  # The parent dataset has already set the message.
                raise
            raise FileNotFoundError(
                f"The dataset {name} needs {error.filename}. Put it there, or set DETECTRON2_DATASETS to the directory "
                "that holds your datasets; datasets/README.md says where each file comes from."
            ) from error
        if class_names is not None:
            if not set(class_names) & set(dataset.class_names):
                raise LabelError(f"{dataset.name} has none of the classes of {name}, such as {class_names[0]!r}.")
            dataset = dataset.with_classes(class_names)
        MetadataCatalog.get(name).set(thing_classes=dataset.class_names, categories=dataset.categories)
        return dataset.records

    DatasetCatalog.register(name, load_records)


def register_labels(
    name: str, path: str | os.PathLike, image_root: str | os.PathLike | None = None, split: str | None = None
) -> None:
    """Register `read_labels(path, image_root, split)` as `name`."""

    def read_split() -> Dataset:
        dataset = read_labels(path, image_root, split)
        logger.info("Using %s", describe_split(dataset))
        return dataset

    register_dataset(name, read_split)


def register_classes(name: str, parent: str, class_names: Sequence[str]) -> None:
    """Register the images of the dataset `parent` as `name`, with only the boxes of `class_names`."""
    register_dataset(name, partial(Dataset.from_catalog, parent), class_names)


def register_shots(task: str, pool: str, shots: Iterable[int] = (1, 5, 10), seeds: Iterable[int] = range(10)) -> None:
    """Register the support sets of `task`, sampled from the dataset `pool` for each of `shots` and `seeds`."""

    def sample_support(count: int, seed: int) -> Dataset:
        return Dataset.from_catalog(pool).sample(count, seed)

    for count, seed in product(shots, seeds):
        register_dataset(get_support_name(task, count, seed), partial(sample_support, count, seed))


def register_task(task: str, directory: str | os.PathLike) -> None:
    """Register the COCO files in `directory`: test.json, support_{K}shot_seed{S}.json and, optionally, train.json."""
    for split in ("train", "test"):
        register_labels(get_split_name(task, split), Path(directory, f"{split}.json"))
    # The standard support sets are registered even if absent, so that using one names the missing file.
    matches = (_SUPPORT_FILE.fullmatch(path.name) for path in Path(directory).glob("support_*.json"))
    for shots, seed in {*product((1, 5, 10), (0, 1)), *((int(match[1]), int(match[2])) for match in matches if match)}:
        register_labels(get_support_name(task, shots, seed), Path(directory, f"support_{shots}shot_seed{seed}.json"))
