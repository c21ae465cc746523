"""Reading and writing video, a frame at a time."""

import math
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import av
import numpy as np
from PIL import Image

from once_d2 import limits
from once_d2.errors import ImageError, LimitError
from once_d2.utils.files import open_atomic
from once_d2.utils.progress import show_progress
from once_d2.utils.streaming import prefetch

from .containers import DemuxProgress, is_truncated
from .images import ImageLike, copy_mutable_image, load_pil_image

_DEFAULT_FRAME_RATE = 25.0
_TIME_BASE = Fraction(1, 60_000)  # MPEG-4 allows a denominator of up to 65,535.
_MAX_MPEG4_SIDE = 8190
_QUANTIZER = "3"


class Video:
    def __init__(self, path: Path):
        self.path = path
        with self._open_stream() as stream:
            pixel_count = stream.cctx.width * stream.cctx.height
            limits.check_limit("the number of pixels in a frame", pixel_count, limits.IMAGE_PIXELS)
            self.frame_rate = float(stream.guessed_rate or stream.average_rate or _DEFAULT_FRAME_RATE)
            self.declared_frame_count: int = stream.frames  # From the header, or 0. Only for showing progress.
        self._frame_count = self._error_count = 0
        self._has_ended_early = False

    def read_frames(self, stride: int = 1) -> Iterator[tuple[float, np.ndarray]]:
        """For one frame in `stride`: its time in seconds since the first, and its upright uint8 [H, W, 3] RGB."""
        return prefetch(self._generate_frames(stride))

    def check_complete(self) -> None:
        """Call after `read_frames`. Raises if part of the video was missing or could not be decoded."""
        if self._has_ended_early or is_truncated(self.path):
            raise ImageError(f"{self.path} breaks off after {self._frame_count} frames; those were searched.")
        if self._error_count:
            raise ImageError(
                f"{self.path} has {self._error_count} damaged packets; {self._frame_count} frames were searched."
            )

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        # A playlist with a video's suffix must not make FFmpeg open a URL.
        options = {"protocol_whitelist": "file"}
        try:
            with av.open(str(self.path.absolute()), container_options=options) as container:
                stream: Any = container.streams.best("video")
                if stream is None or stream.cctx is None:
                    raise ImageError(f"Cannot read {self.path}: it has no video stream that can be decoded.")
                yield stream
        except av.FFmpegError as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged, or is not a video"
            raise ImageError(f"Cannot read {self.path}: {cause}.") from error
        except LimitError as error:
            raise ImageError(f"Cannot read {self.path}: {error}") from error

    def _generate_frames(self, stride: int) -> Iterator[tuple[float, np.ndarray]]:
        self._frame_count = self._error_count = 0
        seconds, offset, interval = 0.0, 0.0, 1 / self.frame_rate
        with self._open_stream() as stream:
            # AVI stores no presentation timestamps, and those that FFmpeg derives are out of order with B-frames.
            uses_dts = stream.container.format.name == "avi"
            may_restart = stream.container.format.name in ("mpeg", "mpegts")  # Their files can be concatenated.
            for frame in self._decode_frames(stream):
                timestamp = frame.dts if uses_dts else frame.pts
                expected = seconds + interval if self._frame_count else 0.0
                if timestamp is None:
                    seconds = expected
                else:
                    time = float(timestamp * stream.time_base)
                    if not self._frame_count or (may_restart and time + offset < seconds):
                        offset = expected - time
                    seconds = time + offset
                if self._frame_count % stride == 0:
                    yield seconds, _convert_frame(frame)
                self._frame_count += 1
        if not self._frame_count:
            raise ImageError(f"Cannot read {self.path}: it has no frame that can be decoded.")

    def _decode_frames(self, stream: Any) -> Iterator[av.VideoFrame]:
        has_keyframe = False  # A cut may start with packets whose reference frames are absent.
        progress = DemuxProgress()
        try:
            for packet in stream.container.demux():
                if packet.size:
                    progress.add_packet(packet)
                if packet.stream.index != stream.index:
                    continue
                has_keyframe |= packet.is_keyframe
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    self._error_count += has_keyframe
        except av.FFmpegError:
            self._error_count += 1
        self._has_ended_early = progress.has_ended_early(stream.container)


def sample_frames(
    source: Video | Iterable[ImageLike], stride: int, frame_rate: float
) -> Iterator[tuple[tuple[int, float], Image.Image]]:
    """((frame index, seconds), RGB image) for one frame in `stride`. `frame_rate` times the frames of an iterable."""
    if not isinstance(stride, int) or stride < 1:
        raise ValueError(f"stride must be an integer of at least 1, got {stride}.")
    if not 0 < frame_rate < math.inf:
        raise ValueError(f"frame_rate must be positive and finite, got {frame_rate}.")
    frames: Iterable[tuple[float, ImageLike]]
    if isinstance(source, Video):
        frames, name, frame_count = source.read_frames(stride), source.path.name, source.declared_frame_count
    else:
        frames = ((index / frame_rate, image) for index, image in islice(enumerate(source), 0, None, stride))
        name, frame_count = "Frames", len(source) if isinstance(source, Sized) else 0
    frames = show_progress(frames, name, "frame", math.ceil(frame_count / stride) or None)
    return (
        ((index * stride, seconds), load_pil_image(copy_mutable_image(image)))
        for index, (seconds, image) in enumerate(frames)
    )


def _convert_frame(frame: av.VideoFrame) -> np.ndarray:
    """To RGB, rotated and mirrored as its display matrix says."""
    pixels = frame.to_ndarray(format="rgb24")
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The matrix maps (x, y) to (a x + c y, b x + d y).
    (a, b), (c, d) = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


class FrameWriter(Protocol):
    def __call__(self, frame: np.ndarray, seconds: float | None = None) -> None:
        """Append an RGB frame. Without `seconds`, it follows the previous one at the frame rate."""


@contextmanager
def open_video_writer(path: Path, frame_rate: float) -> Iterator[FrameWriter]:
    """Writes an MP4 file atomically. Frames are scaled to the size of the first."""
    interval = max(round(1 / (frame_rate * _TIME_BASE)), 1)
    last_timestamp: int | None = None

    def write_frame(frame: np.ndarray, seconds: float | None = None) -> None:
        nonlocal last_timestamp
        if last_timestamp is None:
            scale = min(_MAX_MPEG4_SIDE / max(frame.shape[:2]), 1)
            stream.cctx.height, stream.cctx.width = (max(int(side * scale) // 2 * 2, 2) for side in frame.shape[:2])
            last_timestamp = -interval
        timestamp = last_timestamp + interval if seconds is None else round(seconds / _TIME_BASE)
        encoded = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
        last_timestamp = max(timestamp, last_timestamp + 1)
        encoded.pts, encoded.time_base = last_timestamp, _TIME_BASE
        mux_packets(encoded)

    def mux_packets(frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = interval  # The muxer uses it for the last frame only.
            container.mux(packet)

    with open_atomic(path) as temporary_path:
        container = av.open(str(temporary_path), "w", "mp4")
        try:
            options = {"qmin": _QUANTIZER, "qmax": _QUANTIZER}
            stream: Any = container.add_stream("mpeg4", Fraction(frame_rate).limit_denominator(1001), options)
            stream.time_base = stream.cctx.time_base = _TIME_BASE
            yield write_frame
            mux_packets(None)
            container.close()
        except av.FFmpegError as error:
            raise OSError(error.errno, error.strerror) from error
        finally:
            with suppress(av.FFmpegError):
                container.close()
