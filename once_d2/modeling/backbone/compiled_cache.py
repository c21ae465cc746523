"""Compiled networks on disk, with checksums and a bound on their total size."""

import os
import zlib
from contextlib import suppress

from once_d2.utils.cache import get_cache_directory
from once_d2.utils.files import write_atomically

MAX_CACHE_BYTES = 1_000_000_000  # ViT-S takes 88 MB in fp32, and ViT-B 345 MB.
_CHECKSUM_BYTES = 4


def read_cache_entry(name: str) -> bytes:
    """Return the content stored as `name`, and mark it as recently used.

    Raises:
        OSError: if the entry is absent or damaged. OpenVINO itself does not detect damaged weights.
    """
    path = get_cache_directory("compiled") / name
    with open(path, "rb", buffering=0) as file:
        checksum, content = file.read(_CHECKSUM_BYTES), file.readall()
    if not content or checksum != _compute_checksum(content):
        raise OSError(f"{path} does not match its checksum.")
    with suppress(OSError):  # A read-only cache is still usable.
        os.utime(path)
    return content


def write_cache_entry(name: str, content: bytes) -> None:
    """Store `content` as `name`, and delete the least recently used other entries beyond `MAX_CACHE_BYTES`."""
    directory = get_cache_directory("compiled")
    write_atomically(directory / name, _compute_checksum(content) + content)
    total_bytes = _CHECKSUM_BYTES + len(content)
    others = {path: path.stat() for path in directory.iterdir() if path.name != name}
    for path in sorted(others, key=lambda path: others[path].st_mtime_ns, reverse=True):
        total_bytes += others[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
