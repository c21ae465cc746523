"""Finding the images among the files and directories that a user names."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image
from torch import Tensor

from once_d2.errors import ImageError
from once_d2.utils.progress import show_progress

from .examples import LabeledImage, get_image_path
from .media.file_types import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_video
from .media.images import ImageLike, count_pixels, load_image

Images = ImageLike | Iterable[ImageLike]  # A path may be a directory.

DETECTED = ".detected"  # Ends the stem of the images and videos that `once detect` writes.
_SYSTEM_DIRECTORIES = ("lost+found", "System Volume Information", "$RECYCLE.BIN")


def raise_error(error: OSError) -> None:
    raise error


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_image_or_video(path: Path) -> bool:
    """Also images in unsupported formats, so that they are reported, and those whose suffix is absent or unknown."""
    suffix = path.suffix.lower()
    if suffix in VIDEO_SUFFIXES:
        return is_video(path)
    return is_image(path) or suffix in UNSUPPORTED_IMAGE_SUFFIXES or (os.path.isfile(path) and count_pixels(path) > 0)


def find_images(
    inputs: Sequence[Path],
    is_included: Callable[[Path], bool] = is_image,
    on_error: Callable[[OSError], None] = raise_error,
) -> list[Path]:
    """The files in `inputs`, and those under its directories for which `is_included` is true."""
    paths: list[Path] = []
    for path in inputs:
        if not path.exists():
            raise ImageError(f"{path} does not exist.")
        paths += filter(is_included, list_visible_files(path, on_error)) if path.is_dir() else [path]
    if not paths:
        raise ImageError(f"There is no image in {', '.join(map(str, inputs))}.")
    return list({os.path.abspath(path): path for path in paths}.values())


def load_images(images: Images) -> Iterator[LabeledImage]:
    """Check the paths immediately, and decode each image when the iterator reaches it."""
    image_types = str | io.BytesIO | Image.Image | np.ndarray | Tensor
    is_single_image = isinstance(images, image_types) or not isinstance(images, Iterable)
    sources: list[Any] = []
    for image in cast(Iterable[ImageLike], [images] if is_single_image else images):
        sources += find_images([Path(image)]) if isinstance(image, str | os.PathLike) else [image]
    progress = show_progress(sources, "Reading", "image", enabled=bool(sources))
    return (LabeledImage(load_image(image), {}, get_image_path(image)) for image in progress)


def list_visible_files(
    directory: Path, on_error: Callable[[OSError], None] = raise_error, *, follow_symlinks: bool = True
) -> list[Path]:
    """List files recursively, sorted. Skips hidden files, such as macOS's ._ files, and the outputs of `once detect`.

    Args:
        on_error: called for each directory that cannot be listed.
    """

    def is_cycle(parent: Path, name: str) -> bool:
        if not os.path.islink(parent / name):
            return False
        target, ancestors = os.path.realpath(parent / name), (parent, *parent.parents)
        return any(Path(os.path.realpath(path)).is_relative_to(target) for path in ancestors)

    files = []
    for parent, directories, names in os.walk(directory, onerror=on_error, followlinks=follow_symlinks):
        visible = (name for name in directories if not name.startswith(".") and name not in _SYSTEM_DIRECTORIES)
        directories[:] = [name for name in visible if not is_cycle(Path(parent), name)]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if not file.stem.endswith(DETECTED))
