"""A generated task on which all of training runs in minutes. A class is a pair of a color and a shape."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from PIL import Image, ImageDraw

from ..dataset import Dataset
from .generated import Scene, read_generated

_COLORS = ["red", "orange", "yellow", "green", "blue", "magenta"]
_ANGLES = np.linspace(0, 2 * np.pi, 60, endpoint=False)
_OUTLINES = {  # Corners [N, 2] at any scale.
    "disc": np.c_[np.sin(_ANGLES), np.cos(_ANGLES)],
    "square": np.array([[0, 0], [1, 0], [1, 1], [0, 1]]),
    "triangle": np.array([[0, 1], [2, 1], [1, 0]]),
    "star": np.c_[np.sin(_ANGLES[::6]), -np.cos(_ANGLES[::6])] * np.tile([[1], [0.4]], (5, 1)),
    "hourglass": np.array([[0, 0], [8, 0], [5, 4], [8, 8], [0, 8], [3, 4]]),
    "arch": np.array([[0, 3], [0, 0], [3, 0], [3, 3], [2, 3], [2, 1], [1, 1], [1, 3]]),
}

NOVEL_CLASSES = [f"{color} {shape}" for color, shape in zip(_COLORS, _OUTLINES, strict=True)]
_ALL_CLASSES = [f"{color} {shape}" for color, shape in product(_COLORS, _OUTLINES)]
BASE_CLASSES = [name for name in _ALL_CLASSES if name not in NOVEL_CLASSES]

# The number of images and their classes. No training image shows a novel object, even unlabeled.
SPLITS = {"train": (1500, BASE_CLASSES), "support": (60, NOVEL_CLASSES), "test": (200, _ALL_CLASSES)}

_SIZE = 128


def read_shapes(split: str) -> Dataset:
    return read_generated(split, SPLITS[split][1], _draw_split)


def _draw_split(split: str) -> Iterator[Scene]:
    count, class_names = SPLITS[split]
    rng = np.random.default_rng(list(split.encode()))
    for _ in range(count):
        background = rng.integers(90, 200) + rng.integers(-25, 25, (8, 8, 3))
        image, objects = Image.fromarray(background.astype(np.uint8)).resize((_SIZE, _SIZE)), []
        for quadrant in rng.permutation(4)[: rng.integers(2, 5)]:
            label = int(rng.integers(len(class_names)))
            objects.append((label, _draw_object(image, class_names[label], quadrant, rng)))
        yield image, objects


def _draw_object(image: Image.Image, name: str, quadrant: int, rng: np.random.Generator) -> list[int]:
    """Draw at a random position in `quadrant`, and return x, y, width and height."""
    color, shape = name.split()
    quadrant_side = _SIZE // 2
    size = (quadrant_side * rng.uniform(0.5, 0.8) * rng.uniform(0.85, 1.15, 2)).astype(int)
    corner = quadrant_side * np.array(divmod(quadrant, 2)) + rng.integers(quadrant_side - size + 1)
    outline = _OUTLINES[shape] - _OUTLINES[shape].min(0)
    points = corner + outline / outline.max(0) * (size - 1)
    ImageDraw.Draw(image).polygon(points.flatten().tolist(), color, "black")
    return [*corner.tolist(), *size.tolist()]
