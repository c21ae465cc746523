"""Reading and validating the examples that callers of the API pass, one at a time."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from once_d2 import limits
from once_d2.errors import LabelError

from .boxes import validate_boxes
from .keypoints import KeypointAnnotation, make_keypoint_names, validate_keypoints
from .media.images import ImageLike, describe_image, load_image

Examples = Iterable[tuple[ImageLike, ArrayLike]]
KeypointExamples = Iterable[tuple[ImageLike, ArrayLike, ArrayLike]]


class LabeledImage(NamedTuple):
    pixels: np.ndarray  # uint8 [H, W, 3], upright RGB
    boxes: Mapping[str, np.ndarray]  # By class: [K, 4] inside the image, in its pixels.
    path: str | None = None  # None for an image in memory.

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]


def compute_image_digest(pixels: np.ndarray) -> str:
    """Identifies an image [H, W, 3] by its content, whatever its file's name."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:16]


def get_image_path(image: ImageLike) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def read_examples(name: str, examples: Examples) -> Iterator[LabeledImage]:
    """Load the (image, boxes [K, 4]) pairs of the class `name`. Boxes are x0, y0, x1, y1 in pixels."""
    format_error = LabelError(f"The examples of {name!r} must be a list of (image, boxes) pairs.")
    if not isinstance(examples, Iterable):
        raise format_error
    if isinstance(examples, Sized):
        limits.check_limit(f"The number of examples of {name!r}", len(examples), limits.EXAMPLES_PER_CLASS)
    for example in examples:
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise format_error
        image = load_image(example[0])
        height, width = image.shape[:2]
        boxes = validate_boxes(example[1], height, width, context=describe_image(example[0]))
        yield LabeledImage(image, {name: boxes}, get_image_path(example[0]))


def read_keypoint_examples(
    name: str, examples: KeypointExamples, names: tuple[str, ...] | None
) -> Iterator[KeypointAnnotation]:
    """Load the (image, box [4], keypoints [P, 3]) triples of the class `name`, except entirely unlabeled ones."""
    has_labeled_keypoint = False
    for source, box, keypoints in examples:
        image, context = load_image(source), describe_image(source)
        (clipped_box,) = validate_boxes(cast(ArrayLike, [box]), image.shape[0], image.shape[1], context)
        array = validate_keypoints(keypoints, clipped_box, None if names is None else len(names), context)
        names = names or tuple(make_keypoint_names(len(array)))
        if array[:, 2].any():
            has_labeled_keypoint = True
            yield KeypointAnnotation(name, names, image, clipped_box, array)
    if not has_labeled_keypoint:
        raise LabelError(f"No example of {name!r} has a labeled keypoint.")
