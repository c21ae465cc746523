"""Detecting an incomplete video by byte counts. A header's frame count, rate or duration alone is only an estimate."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_EBML_SIGNATURE, _EBML_SEGMENT_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF
_MIN_COMPLETE_FRACTION = 0.9
_MICROSECONDS = 1_000_000


@dataclass
class DemuxProgress:
    """How far the packets of all streams have reached."""

    end_seconds: float = 0
    end_offset: int = 0
    has_partial_packet: bool = False

    def add_packet(self, packet: Any) -> None:
        if packet.pts is not None:
            self.end_seconds = max(self.end_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        self.end_offset = max(self.end_offset, (packet.pos or 0) + packet.size)
        self.has_partial_packet = packet.is_corrupt

    def has_ended_early(self, container: Any) -> bool:
        """Whether they stopped short of the declared duration, either inside a packet or before the end of the file."""
        is_short = self.end_seconds < _MIN_COMPLETE_FRACTION * (container.duration or 0) / _MICROSECONDS
        return is_short and (self.has_partial_packet or self.end_offset < _MIN_COMPLETE_FRACTION * container.size)


def is_truncated(path: Path) -> bool:
    """Whether an MP4, QuickTime, Matroska, WebM or AVI file is shorter than it declares. False for other formats."""
    with open(path, "rb") as file:
        signature, file_size = file.read(8), os.path.getsize(path)
        try:
            if signature.startswith(_EBML_SIGNATURE):
                return _read_matroska_end(file) > file_size
            if signature.startswith(b"RIFF"):
                return _read_riff_end(file) > file_size
            return signature[4:] in (b"ftyp", b"moov", b"wide", b"mdat") and _read_mp4_end(file) > file_size
        except (struct.error, IndexError):  # The file ends inside a size field.
            return True


def _read_matroska_end(file: IO[bytes]) -> int:
    def read_size() -> int:
        """0 for the reserved value that means unknown, as in a live recording."""
        first_byte = file.read(1)
        length = 9 - first_byte[0].bit_length()
        mask = (1 << 7 * length) - 1
        return (int.from_bytes(first_byte + file.read(length - 1)) & mask) % mask

    file.seek(len(_EBML_SIGNATURE))
    file.seek(read_size(), os.SEEK_CUR)
    return read_size() + file.tell() if file.read(4) == _EBML_SEGMENT_ID else 0


def _read_riff_end(file: IO[bytes]) -> int:
    """An AVI file above 1 GB has several RIFF chunks."""
    end = file.seek(0)
    while file.read(4) == b"RIFF":
        (size,) = struct.unpack("<I", file.read(4))
        if size == _UNKNOWN_RIFF_SIZE:
            break
        end = file.seek(size, os.SEEK_CUR)
    return end


def _read_mp4_end(file: IO[bytes]) -> int:
    """The end of the last box of media data. What follows it may be a vendor's trailer, and no box."""
    offset = end = file.seek(0)
    file_size = os.fstat(file.fileno()).st_size
    while offset + 8 <= file_size:
        file.seek(offset)
        size, box_type = struct.unpack(">I4s", file.read(8))
        if size == 1:
            (size,) = struct.unpack(">Q", file.read(8))
        if size < 8:  # 0 means up to the end of the file.
            break
        offset += size
        if box_type in (b"mdat", b"moof"):
            end = offset
    return end
