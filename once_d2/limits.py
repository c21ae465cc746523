"""How large an input may be. Each is checked before the input is decoded."""

import os

from .errors import LimitError

IMAGE_PIXELS = 150_000_000
FILE_BYTES = 1_000_000_000  # Of an image, a label file or a class file.
UPLOAD_BYTES = 100_000_000  # Of a request to `once serve`.
CLASSES = 10_000
EXAMPLES_PER_CLASS = 1_000_000
BOXES_PER_IMAGE = 10_000
TRACKED_OBJECTS_PER_FRAME = 5_000  # Association compares every track with every detection.
DETECTIONS_PER_IMAGE = 100_000
POINTS_PER_CLASS = 1_000
NAME_CHARACTERS = 200


def check_limit(what: str, amount: int, limit: int) -> None:
    """Raise LimitError if `amount` exceeds `limit`. `what` starts the message: "photo.jpg: the number of pixels"."""
    if amount > limit:
        raise LimitError(f"{what} is {amount:,}, and the limit is {limit:,}.")


def check_file_size(path: str | os.PathLike) -> None:
    """Raise LimitError if the file at `path` is larger than FILE_BYTES."""
    check_limit(f"{path}: its size in bytes", os.path.getsize(path), FILE_BYTES)
