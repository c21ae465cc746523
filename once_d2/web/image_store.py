"""The images that the server may read: those under one directory."""

import io
import os
import re
from itertools import count
from pathlib import Path, PurePosixPath

from filelock import FileLock

from once_d2.data.image_files import list_visible_files
from once_d2.data.media.file_types import IMAGE_SUFFIXES
from once_d2.data.media.images import load_pil_image, read_image_size
from once_d2.errors import ImageError
from once_d2.utils.files import write_atomically

FileSignature = tuple[int, int, int] | None

_UPLOAD_DIRECTORY = "uploads"
_MAX_STEM_LENGTH = 50
_VALID_NAME = re.compile("[^\0\ud800-\udfff]+")  # Text that both a path and JSON can hold.


def get_file_signature(path: str | os.PathLike) -> FileSignature:
    """A value that changes when the file does. None if the file does not exist."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class ImageStore:
    """An image's name is its path relative to the directory, with forward slashes."""

    def __init__(self, directory: Path):
        if not directory.is_dir():
            raise NotADirectoryError(f"{directory} is not a directory.")
        self.directory = directory.resolve()

    def list_names(self) -> list[str]:
        paths = list_visible_files(self.directory, on_error=lambda _: None, follow_symlinks=False)
        prefix_length = len(os.path.join(self.directory, ""))
        # No parent of these paths is a symlink, so only a path that is one itself needs the slow resolution.
        names = (path.as_posix()[prefix_length:] for path in paths if not path.is_symlink() or self._is_inside(path))
        return [name for name in names if self._is_visible_image(name)]

    def get_path(self, name: str) -> Path:
        """Raises FileNotFoundError for a hidden file, a file that is not an image, or one outside the directory."""
        if not self._is_visible_image(name) or not self._is_inside(self.directory / name):
            raise FileNotFoundError(f"The directory has no image {name!r}.")
        return self.directory / name

    def read_size(self, name: str) -> tuple[int, int]:
        """The upright height and width."""
        return read_image_size(self.get_path(name))

    def add_image(self, file_name: str, content: bytes) -> str:
        """Save `content` under uploads/ without replacing another file, and return its name."""
        source = PurePosixPath(file_name.replace("\\", "/"))
        try:
            if source.suffix.lower() not in IMAGE_SUFFIXES:
                raise ImageError(f"The suffix {source.suffix!r} is not one of {', '.join(sorted(IMAGE_SUFFIXES))}.")
            load_pil_image(io.BytesIO(content))
        except ImageError as error:
            raise ImageError(f"{source.name}: {error}") from error
        if not self._is_inside(uploads := self.directory / _UPLOAD_DIRECTORY):
            raise PermissionError(f"{_UPLOAD_DIRECTORY} is a symlink to a path outside the directory.")
        stem = re.sub(r"[^\w ()-]", "_", source.stem)[:_MAX_STEM_LENGTH]
        with FileLock(uploads / ".lock"):
            paths = (uploads / f"{stem}{f' ({n})' if n > 1 else ''}{source.suffix}" for n in count(1))
            path = next(p for p in paths if not p.is_symlink() and (not p.exists() or p.read_bytes() == content))
            write_atomically(path, content)
        return f"{_UPLOAD_DIRECTORY}/{path.name}"

    def _is_visible_image(self, name: str) -> bool:
        return (
            _VALID_NAME.fullmatch(name) is not None
            and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
            and all(part and not part.startswith(".") for part in name.split("/"))
            and os.path.isfile(os.path.join(self.directory, name))
        )

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.directory)  # Path.resolve raises on a symlink loop.
