"""The paths of the files that `once detect` writes, and saving images."""

import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from once_d2.data.image_files import DETECTED
from once_d2.utils.files import append_suffix, check_inputs_are_kept, write_atomically

from .counts import COLUMNS

VIDEO_LABEL_SUFFIXES = {"coco": ".coco.json", "mot": ".mot.txt"}

_MAX_JPEG_SIDE = 65_500
_DETECTIONS_PREFIX = re.compile(rb'\s*(\Z|\[\s*(\]|\{\s*"image"\s*:))')
_COUNTS_PREFIX = re.compile(rb"(\xef\xbb\xbf)?(\Z|%b)" % ",".join(COLUMNS).encode())


@dataclass(frozen=True)
class OutputPaths:
    """Outputs mirror the inputs' directories and keep their whole names, so that no two collide."""

    output_directory: Path
    input_root: str

    @property
    def detections_path(self) -> Path:
        return self.output_directory / "detections.json"

    @property
    def counts_path(self) -> Path:
        return self.output_directory / "counts.csv"

    def get_image_path(self, image: Path, page: int | None = None, infix: str = "") -> Path:
        """Of the annotated copy."""
        return self._mirror_path(image, f"{'' if page is None else f'.page{page}'}{infix}{DETECTED}.jpg")

    def get_video_paths(self, video: Path) -> tuple[Path, Path]:
        """Of the annotated video and of its detections."""
        return self._mirror_path(video, f"{DETECTED}.mp4"), self._mirror_path(video, ".detections.jsonl")

    def get_video_labels_path(self, video: Path, label_format: str) -> Path:
        """`label_format` is one of `VIDEO_LABEL_SUFFIXES`."""
        return self._mirror_path(video, VIDEO_LABEL_SUFFIXES[label_format])

    def check_overwrites(self, images: Sequence[Path], videos: Sequence[Path], other_inputs: Sequence[Path]) -> None:
        """Raise if the run would replace one of its inputs, or a detections.json or counts.csv of another origin."""
        outputs = [*map(self.get_image_path, images), *(p for video in videos for p in self.get_video_paths(video))]
        check_inputs_are_kept([self.detections_path, self.counts_path, *outputs], [*images, *videos, *other_inputs])
        if images:
            _check_prefix(self.detections_path, _DETECTIONS_PREFIX)
        _check_prefix(self.counts_path, _COUNTS_PREFIX)

    def _mirror_path(self, path: Path, suffix: str) -> Path:
        return append_suffix(self.output_directory / os.path.relpath(path, self.input_root), suffix)


def _check_prefix(path: Path, prefix: re.Pattern[bytes]) -> None:
    if path.is_file():
        with open(path, "rb") as file:
            if not prefix.match(file.read(1024)):
                raise FileExistsError(f"{path} was not written by `once detect`. Move it, or change --output.")


def get_image_format(path: Path) -> str:
    """Return Pillow's name for the format that the suffix of `path` selects. Raise if Pillow cannot write it."""
    image_format = Image.registered_extensions().get(path.suffix.lower())
    if image_format not in Image.SAVE:
        raise ValueError(f"Cannot write {path}: expected an image suffix such as .png or .jpg.")
    return image_format


def save_image(image: Image.Image, path: Path) -> None:
    """Atomically, in the format that the suffix names. An image too large for JPEG is reduced to fit."""
    image_format = get_image_format(path)
    if image_format == "JPEG" and (scale := _MAX_JPEG_SIDE / max(image.size)) < 1:
        image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    image.save(buffer := io.BytesIO(), image_format, quality=90)  # On a file, Pillow ignores a short write.
    write_atomically(path, buffer.getvalue())
