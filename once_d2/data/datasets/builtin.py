"""The datasets that the shipped configs and the protocols name. datasets/README.md gives their layout."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from detectron2.data import DatasetCatalog
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from ..catalog import (
    get_split_name,
    get_support_name,
    register_classes,
    register_dataset,
    register_labels,
    register_shots,
    register_task,
)
from ..dataset import Dataset
from ..labels import read_labels
from ..synthetic import read_synthetic_dataset
from . import deepfashion2, published, shapes
from .domains import read_domains
from .keypoint_classes import convert_to_keypoint_classes, select_keypoints
from .published import VOC_CLASSES

_VOC_IN_COCO = {1, 2, 3, 4, 5, 6, 7, 9, 16, 17, 18, 19, 20, 21, 44, 62, 63, 64, 67, 72}
COCO_NOVEL = [category["name"] for category in COCO_CATEGORIES if category["id"] in _VOC_IN_COCO]
COCO_BASE = [c["name"] for c in COCO_CATEGORIES if c["isthing"] and c["id"] not in _VOC_IN_COCO]
_PERSON_KEYPOINTS = {  # A flip pair stays in one group: flipping would otherwise leak a novel keypoint.
    group: [f"{side}_{part}" for part in parts for side in ("left", "right")]
    for group, parts in {
        "base": ["eye", "shoulder", "wrist", "hip", "ankle"],
        "val": ["ear"],
        "novel": ["elbow", "knee"],
    }.items()
}
_PERSON_KEYPOINTS["novel"].append("nose")


def _register_base_and_novel(task: str, base: Sequence[str], novel: Sequence[str]) -> None:
    for name in (get_split_name(task, "train"), get_split_name(task, "test")):
        register_classes(f"{name}_base", name, base)
        register_classes(f"{name}_novel", name, novel)


def _register_coco(root: Path) -> None:
    register_task("coco", root / "coco")
    for split, directory, published_file in [("train", "train2017", "trainvalno5k"), ("test", "val2017", "5k")]:
        labels = root / f"coco/annotations/instances_{directory}.json"
        register_labels(get_split_name("coco2017", split), labels, root / "coco" / directory)
        register_dataset(get_split_name("cocosplit", split), partial(published.read_coco_split, root, published_file))
    for task in ("coco", "coco2017", "cocosplit"):
        _register_base_and_novel(task, COCO_BASE, COCO_NOVEL)
    register_shots("coco2017", "once_coco2017_train_novel")
    for shots, seed in product((1, 2, 3, 5, 10, 30), range(10)):
        read = partial(published.read_coco_support, root, COCO_NOVEL, shots, seed)
        register_dataset(get_support_name("cocosplit", shots, seed), read, COCO_NOVEL)


def _register_voc(root: Path) -> None:
    register_task("voc", root / "voc")
    for task, (split, image_set) in product(("voc2007", "vocsplit"), [("train", "trainval"), ("test", "test")]):
        listing = root / f"VOC2007/ImageSets/Main/{image_set}.txt"
        register_dataset(get_split_name(task, split), partial(read_labels, listing), VOC_CLASSES)
    register_shots("voc2007", "once_voc2007_train")
    for shots, seed in product((1, 2, 3, 5, 10), range(30)):
        read = partial(published.read_voc_support, root, shots, seed)
        register_dataset(get_support_name("vocsplit", shots, seed), read, VOC_CLASSES)


def _register_shapes() -> None:
    for split in shapes.SPLITS:
        register_dataset(get_split_name("shapes", split), partial(shapes.read_shapes, split))
    _register_base_and_novel("shapes", shapes.BASE_CLASSES, shapes.NOVEL_CLASSES)
    register_shots("shapes", "once_shapes_support")


def _register_keypoints(root: Path) -> None:
    def register_group(parent: str, group: str, select_subset: Callable[[Dataset], Dataset]) -> None:
        name = f"{parent}_{group}"
        register_dataset(name, lambda: select_subset(Dataset.from_catalog(parent)))
        register_dataset(f"{name}_points", lambda: convert_to_keypoint_classes(Dataset.from_catalog(name)))

    garments = {"base": deepfashion2.BASE, "val": deepfashion2.VALIDATION, "novel": deepfashion2.NOVEL}
    register_task("person_landmarks", root / "person_landmarks")
    for split, directory in [("train", "train"), ("test", "validation")]:
        name = get_split_name("deepfashion2", split)
        register_dataset(name, partial(deepfashion2.read_deepfashion2, root / "deepfashion2" / directory))
        for group, categories in garments.items():
            register_group(name, group, partial(Dataset.select_classes, names=categories))
            register_group(
                get_split_name("person_landmarks", split),
                group,
                partial(select_keypoints, names=_PERSON_KEYPOINTS[group]),
            )


def _register_all(root: Path) -> None:
    _register_coco(root)
    _register_voc(root)
    _register_shapes()
    _register_keypoints(root)
    register_dataset("once_specimens", read_synthetic_dataset)
    register_dataset("once_domains_train", partial(read_domains, root / "domains"))
    register_dataset("once_domains_train_base", partial(read_domains, root / "domains", with_voc_classes=False))
    for labels in root.glob("*/test.json"):
        if get_split_name(labels.parent.name, "test") not in DatasetCatalog:
            register_task(labels.parent.name, labels.parent)


_register_all(Path(os.getenv("DETECTRON2_DATASETS", "datasets")).expanduser())
