"""Datasets that are generated on first use and cached on disk."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from detectron2.structures import BoxMode
from filelock import FileLock
from PIL import Image

from once_d2.utils.cache import get_cache_directory
from once_d2.utils.files import write_atomically

from ..dataset import Dataset, Record
from ..labels.coco import read_coco
from ..labels.writing import convert_to_coco

# An image, and for each object its index in the class names and its x, y, width and height.
Scene = tuple[Image.Image, list[tuple[int, list[int]]]]


def create_cache_directory(name: str, source_files: Iterable[Path]) -> Path:
    """The directory of the dataset `name`. Its path depends on the content of `source_files`."""
    version = hashlib.sha256(b"".join(path.read_bytes() for path in source_files)).hexdigest()[:12]
    directory = get_cache_directory("generated") / version / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def read_generated(name: str, class_names: Sequence[str], generate: Callable[[str], Iterable[Scene]]) -> Dataset:
    """Read the cached result of `generate(name)`. A change to the module that defines `generate` invalidates it."""
    labels = create_cache_directory(name, [Path(inspect.getfile(generate))]) / "labels.json"
    with FileLock(labels.with_name("lock")):
        if not labels.exists():
            _write_scenes(generate(name), class_names, labels)
    return read_coco(labels)


def _write_scenes(scenes: Iterable[Scene], class_names: Sequence[str], labels: Path) -> None:
    records: list[Record] = []
    for index, (image, objects) in enumerate(scenes):
        image.save(labels.with_name(f"{index}.jpg"), quality=95)
        annotations = [{"category_id": label, "bbox": box, "bbox_mode": BoxMode.XYWH_ABS} for label, box in objects]
        records.append({"image_id": index, "width": image.width, "height": image.height, "annotations": annotations})
    categories = {name: {"id": index} for index, name in enumerate(class_names)}
    dataset = Dataset(str(labels), records, list(class_names), categories)
    content = convert_to_coco(dataset, [f"{record['image_id']}.jpg" for record in records])
    write_atomically(labels, json.dumps(content).encode())
