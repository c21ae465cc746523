"""The classes to label, and their aliases in other models' vocabularies."""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from once_d2.errors import LabelError

_IMAGENET_RANGE = re.compile(r"imagenet:(\d+)(?:-(\d+))?")

_COCO_ALIASES = {
    "airplane": ["aeroplane", "airliner", "warplane"],
    "apple": ["Granny Smith"],
    "bear": ["imagenet:294-297"],
    "bed": ["four-poster"],
    "bench": ["park bench"],
    "bicycle": ["mountain bike", "bicycle-built-for-two"],
    "bird": ["imagenet:7-24", "imagenet:80-100", "imagenet:127-146"],
    "boat": ["canoe", "catamaran", "container ship", "fireboat", "gondola", "lifeboat", "speedboat", "yawl"],
    "bottle": ["beer bottle", "pop bottle", "water bottle", "wine bottle"],
    "bowl": ["mixing bowl", "soup bowl"],
    "bus": ["minibus", "school bus", "trolleybus"],
    "car": ["beach wagon", "cab", "convertible", "limousine", "sports car"],
    "cat": ["imagenet:281-285"],
    "cell phone": ["cellular telephone"],
    "chair": ["barber chair", "folding chair", "rocking chair"],
    "clock": ["analog clock", "wall clock"],
    "couch": ["sofa", "studio couch"],
    "cow": ["ox"],
    "cup": ["coffee mug"],
    "dog": ["imagenet:151-268"],
    "elephant": ["tusker", "Indian elephant", "African elephant"],
    "hair drier": ["hand blower"],
    "horse": ["sorrel"],
    "keyboard": ["computer keyboard"],
    "laptop": ["notebook"],
    "motorcycle": ["motorbike", "moped", "motor scooter"],
    "remote": ["remote control"],
    "sheep": ["ram", "bighorn"],
    "skis": ["ski"],
    "teddy bear": ["teddy"],
    "tennis racket": ["racket"],
    "tie": ["bow tie", "Windsor tie"],
    "toilet": ["toilet seat"],
    "train": ["bullet train", "electric locomotive", "freight car", "steam locomotive"],
    "truck": ["fire engine", "garbage truck", "moving van", "pickup", "tow truck", "trailer truck"],
    "tv": ["tvmonitor", "television"],
}


class Vocabulary:
    def __init__(self, aliases: Mapping[str, Sequence[str]]):
        """`aliases` lists each class's other names. "imagenet:151-268" denotes a range of ImageNet class indices."""
        self.class_names = list(aliases)
        self._classes: dict[str | int, int] = {}
        for label, (name, class_aliases) in enumerate(aliases.items()):
            for alias in (name, *class_aliases):
                for key in _parse_alias(alias):
                    if self._classes.setdefault(key, label) != label:
                        raise ValueError(f"{alias!r} names both {self.class_names[self._classes[key]]!r} and {name!r}")

    @classmethod
    def from_coco(cls) -> Self:
        return cls({c["name"]: _COCO_ALIASES.get(c["name"], []) for c in COCO_CATEGORIES if c["isthing"]})

    @classmethod
    def from_file(cls, path: str | os.PathLike) -> Self:
        """Read a JSON object that maps each class name to a list of aliases."""
        try:
            aliases = json.loads(Path(path).read_bytes())
            lists = aliases.values() if isinstance(aliases, dict) else []
            if not lists or not all(isinstance(each, list) and all(isinstance(a, str) for a in each) for each in lists):
                raise ValueError('expected an object such as {"couch": ["sofa"], "cup": []}')
            return cls(aliases)
        except ValueError as error:
            raise LabelError(f"Cannot use the vocabulary {path}: {error}") from error

    def find_class(self, name: str, imagenet_index: int | None = None) -> int:
        """Return the class index of another model's label, or -1. `imagenet_index` takes precedence over `name`."""
        if imagenet_index in self._classes:
            return self._classes[imagenet_index]
        return self._classes.get(_normalize_name(name), -1)


def _parse_alias(alias: str) -> Sequence[str | int]:
    if match := _IMAGENET_RANGE.fullmatch(alias):
        return range(min(int(match[1]), 1000), min(int(match[2] or match[1]) + 1, 1000))
    if not _normalize_name(alias):
        raise ValueError(f"the name {alias!r} is blank")
    return [_normalize_name(alias)]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name)).casefold()
