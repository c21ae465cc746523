"""Training data split into domains: sets of images whose classes are labeled consistently."""

import json
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from ..dataset import Dataset, Record, get_boxes_and_classes, load_record_image
from ..labels import read_labels

DOMAIN = "domain"  # An optional key of a record. Records of one dataset without it form one domain.

_MAX_SAMPLING_IMAGES = 1000  # A class that is in more images is not sampled more often.


def read_domains(root: Path, *, with_voc_classes: bool = True) -> Dataset:
    """Every `root`/NAME/train.json as one dataset, with classes named "NAME/CLASS".

    Args:
        with_voc_classes: include the files whose `info.has_voc_classes` is true.
    """
    records: list[Record] = []
    class_names: list[str] = []
    for path in sorted(directory / "train.json" for directory in root.iterdir() if directory.is_dir()):
        if with_voc_classes or not json.loads(path.read_bytes()).get("info", {}).get("has_voc_classes"):
            part, offset = read_labels(path), len(class_names)
            class_names += [f"{path.parent.name}/{name}" for name in part.class_names]
            for record in part.records:
                annotations = [each | {"category_id": each["category_id"] + offset} for each in record["annotations"]]
                records.append(record | {"annotations": annotations, DOMAIN: path.parent.name})
    return Dataset(str(root), records, class_names)


class Domain:
    def __init__(self, records: list[Record], index: int):
        """`index` identifies the domain among all those of a training run."""
        self.records, self.index = records, index
        self.boxes, self.classes = zip(*map(get_boxes_and_classes, records), strict=True)
        self.images: dict[int, Image.Image] = {}  # The decoded images, by record index.
        self.class_images: dict[int, list[int]] = defaultdict(list)
        for image_index, classes in enumerate(self.classes):
            for label in set(classes.tolist()):
                self.class_images[label].append(image_index)
        self.labels = sorted(self.class_images)
        counts = np.array([min(len(self.class_images[label]), _MAX_SAMPLING_IMAGES) for label in self.labels])
        weights = np.sqrt(counts - 0.99)  # A class in a single image has examples only in the image that is searched.
        self.label_probabilities = weights / weights.sum()

    @property
    def sampling_weight(self) -> float:
        return (len(self.records) * min(len(self.labels), 9) ** 0.5) ** 0.5

    def load_image(self, index: int) -> Image.Image:
        return self.images.get(index) or Image.fromarray(load_record_image(self.records[index]))


def split_domains(dataset: Dataset, first_index: int) -> list[Domain]:
    """The domains that have a box, numbered from `first_index`."""
    groups = defaultdict(list)
    for record in dataset.records:
        groups[record.get(DOMAIN)].append(record)
    domains = (Domain(records, index) for index, records in enumerate(groups.values(), first_index))
    return [domain for domain in domains if domain.labels]


def cache_images(domains: Sequence[Domain], max_bytes: float) -> None:
    """Decode images in order until `max_bytes` is reached. Forked data loader workers then share them."""
    entries = [(domain, index) for domain in domains for index in range(len(domain.records))]
    sizes = np.cumsum([4 * each.records[index]["height"] * each.records[index]["width"] for each, index in entries])
    entries = entries[: int(np.searchsorted(sizes, max_bytes))]
    with ThreadPoolExecutor() as executor:
        images = executor.map(lambda entry: entry[0].load_image(entry[1]), entries)
        for (domain, index), image in zip(entries, images, strict=True):
            domain.images[index] = image
