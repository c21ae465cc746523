"""Class files on disk."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from once_d2 import limits
from once_d2.errors import ClassFileError
from once_d2.utils.files import write_atomically

from .records import ClassRecord, pack_records, unpack_records

_CHECKSUM = "sha256"


def write_class_file(path: str | os.PathLike, records: Mapping[str, ClassRecord], fingerprint: str) -> None:
    """Atomically replace `path` by `records`, which were computed with the features `fingerprint`."""
    tensors = pack_records(records, fingerprint)
    content = save(tensors | {_CHECKSUM: _compute_checksum(tensors)})
    limits.check_limit(f"{path}: its size in bytes", len(content), limits.FILE_BYTES)  # Or it could not be read again.
    write_atomically(path, content)


def read_class_file(path: str | os.PathLike) -> tuple[dict[str, ClassRecord], str]:
    """The records by name, and the fingerprint of the features that they were made from."""
    limits.check_file_size(path)
    try:
        tensors = load(Path(path).read_bytes())
        stored, content = tensors.pop(_CHECKSUM, None), unpack_records(tensors)
        if stored is None or not stored.equal(_compute_checksum(tensors)):
            raise ClassFileError("it was altered or damaged after it was saved: its checksum is wrong")
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise ClassFileError(
            f"Cannot read the class file {path}: it is truncated, or is not a class file ({error})"
        ) from error
    except ClassFileError as error:
        raise ClassFileError(f"Cannot read the class file {path}: {error}") from error
    return content


def lock_class_file(path: str | os.PathLike) -> FileLock:
    """Hold this from reading to writing, so that two programs on one file both keep their change. Reentrant."""
    target = Path(path).resolve()
    return FileLock(target.with_name(f".{target.name}.lock"), is_singleton=True)


def compute_record_digest(name: str, record: ClassRecord) -> bytes:
    """Return a SHA-256 digest that is unchanged by saving and loading the class."""
    return _compute_checksum(pack_records({name: record}, "")).numpy().tobytes()


def _compute_checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
