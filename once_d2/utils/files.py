"""Writing files and directories so that a crash or a full disk leaves the previous ones intact."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_MAX_NAME_BYTES = 255


def write_atomically(path: str | os.PathLike, content: bytes) -> None:
    with open_atomic(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def open_atomic(path: str | os.PathLike) -> Iterator[Path]:
    """Yield the path of an empty hidden file with the same suffix. It replaces `path` unless the block raises."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        with open(temporary_path, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield temporary_path
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, temporary_path, os.fspath(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def append_suffix(path: Path, suffix: str) -> Path:
    """`path` with `suffix` appended. A name that would be too long is shortened, and made unique by a digest."""
    name = path.name
    if len(os.fsencode(name + suffix)) > _MAX_NAME_BYTES:
        suffix = f"~{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}{suffix}"
        while len(os.fsencode(name + suffix)) > _MAX_NAME_BYTES:
            name = name[:-1]
    return path.with_name(name + suffix)


def check_inputs_are_kept(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if one of `outputs` is one of `inputs`, by whatever symlink or spelling."""

    def index_by_inode(paths: Iterable[Path]) -> dict[tuple[int, int], Path]:
        statuses = ((os.stat(path), path) for path in paths if os.path.isfile(path))
        return {(status.st_dev, status.st_ino): path for status, path in statuses}

    existing = index_by_inode(outputs)
    for inode, path in index_by_inode(inputs if existing else ()).items():
        if inode in existing:
            raise FileExistsError(f"The output {existing[inode]} would replace the input {path}. Change --output.")


def check_output_directory(directory: Path) -> None:
    """Raise unless `directory` is writable or can be created. Nothing is created."""
    existing = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise NotADirectoryError(f"Cannot write to {directory}: {existing} is not a directory.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"Cannot write to {directory}: {existing} is not writable.")


def check_output_file(path: Path) -> None:
    """Raise unless `write_atomically` can create or replace `path`. Nothing is created."""
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: expected a file path, got a directory.")
    check_output_directory(Path(os.path.realpath(path)).parent)


def check_directory_is_new(directory: str | os.PathLike) -> None:
    if (path := Path(directory)).exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{directory} exists already, and is never overwritten. Move it, or choose a new path.")


@contextmanager
def create_directory_atomically(directory: str | os.PathLike) -> Iterator[Path]:
    """Yield the path of an empty hidden directory, which becomes `directory` if the block raises no exception."""
    check_directory_is_new(directory)
    target = Path(directory).absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".draft-", dir=target.parent) as temporary_parent:
        (temporary_path := Path(temporary_parent, "directory")).mkdir()
        yield temporary_path
        temporary_path.replace(target)
