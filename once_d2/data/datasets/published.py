"""The standard few-shot splits and support sets, in the layout of ucbdrive/few-shot-object-detection."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from detectron2.data.datasets.pascal_voc import CLASS_NAMES

from ..dataset import Dataset, Record
from ..labels.building import read_listing
from ..labels.coco import read_coco
from ..labels.voc import read_voc_files

VOC_CLASSES = list(CLASS_NAMES)


def read_coco_split(root: Path, name: str) -> Dataset:
    return _read_coco_2014(root, root / f"cocosplit/datasplit/{name}.json")


def read_coco_support(root: Path, class_names: Sequence[str], shots: int, seed: int) -> Dataset:
    directory = _get_seed_directory(root / "cocosplit", seed)
    files = {name: directory / f"full_box_{shots}shot_{name}_trainval.json" for name in class_names}
    return _merge_records_by_image(
        [_read_coco_2014(root, path).select_classes([name]).filter_annotated() for name, path in files.items()]
    )


def read_voc_support(root: Path, shots: int, seed: int) -> Dataset:
    """Read a support set. A class's listed images may have more than `shots` boxes; `seed` then samples among them."""
    parts = []
    for name in VOC_CLASSES:
        listing = _get_seed_directory(root / "vocsplit", seed) / f"box_{shots}shot_{name}_train.txt"
        image_ids = [PureWindowsPath(line).stem for line in read_listing(listing)]  # Takes either kind of slash.
        # Only the ids of VOC2012 have an underscore.
        files = [root / ("VOC2012" if "_" in i else "VOC2007") / f"Annotations/{i}.xml" for i in image_ids]
        parts.append(read_voc_files(listing, files).select_classes([name]).sample(shots, seed))
    return _merge_records_by_image(parts)


def _get_seed_directory(directory: Path, seed: int) -> Path:
    return directory / f"seed{seed}" if seed else directory


def _read_coco_2014(root: Path, path: Path) -> Dataset:
    """COCO 2017 has the same images under the same ids, so they are read from its directories."""
    dataset = read_coco(path)
    in_val2017 = {image.name for image in (root / "coco/val2017").iterdir()}
    for record in dataset.records:
        name = Path(record["file_name"]).name.rpartition("_")[2]
        record["file_name"] = str(root / "coco" / ("val2017" if name in in_val2017 else "train2017") / name)
    return dataset


def _merge_records_by_image(parts: Sequence[Dataset]) -> Dataset:
    dataset = Dataset.concatenate(parts)
    records: dict[str, Record] = {}
    for record in dataset.records:
        records.setdefault(record["file_name"], record | {"annotations": []})["annotations"] += record["annotations"]
    return dataset.with_records(list(records.values()))
