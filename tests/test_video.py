"""Timestamps, rotation and truncation in real containers."""

from fractions import Fraction

import av
import numpy as np
import pytest

from once_d2.data.media.video import Video, open_video_writer
from once_d2.errors import ImageError

FRAME = np.random.default_rng(0).integers(0, 60, (48, 64, 3), "uint8")
FRAME[:24, :32] += 190
REGULAR_TIMES = [index / 10 for index in range(20)]
VARIABLE_TIMES = [0, 0.1, 0.2, 1.5, 1.6, 4]


def write_video(path, times=REGULAR_TIMES, codec="libx264", audio_seconds=0, display=None):
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 10)
        stream.cctx.width, stream.cctx.height, stream.cctx.gop_size = 64, 48, 5
        if display:
            stream.set_display_rotation(**display)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for time in times:
            frame = av.VideoFrame.from_ndarray(FRAME, "rgb24")
            frame.pts, frame.time_base = round(10 * time), Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), "float32"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return path


def read_times(path):
    video = Video(path)
    times = [seconds for seconds, _ in video.read_frames()]
    video.check_complete()
    return times


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "avi", "ts", "flv", "h264"])
def test_read_frames_gives_timestamps_in_every_container(tmp_path, suffix):
    assert read_times(write_video(tmp_path / f"a.{suffix}")) == pytest.approx(REGULAR_TIMES)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_check_complete_accepts_variable_rate_and_longer_audio(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", VARIABLE_TIMES, audio_seconds=9)
    assert read_times(path) == pytest.approx(VARIABLE_TIMES)


def test_check_complete_accepts_stream_copied_cut(tmp_path):
    with av.open(str(write_video(tmp_path / "a.mp4"))) as source, av.open(str(tmp_path / "cut.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.dts is not None:  # Negative timestamps become an edit list, as with `ffmpeg -ss 0.8 -c copy`.
                shift = round(0.8 / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                cut.mux(packet)
    assert read_times(tmp_path / "cut.mp4") == pytest.approx(REGULAR_TIMES[:12])


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_check_complete_truncated_file_error_names_file(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", codec="mpeg4")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    with pytest.raises(ImageError, match=f"a.{suffix} breaks off after"):
        read_times(path)


def test_check_complete_demuxer_failure_error_names_file(tmp_path):
    content = (path := write_video(tmp_path / "a.mkv", codec="mpeg4")).read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(ImageError, match="a.mkv breaks off after"):
        read_times(path)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("hflip", [False, True])
def test_read_frames_applies_display_matrix(tmp_path, degrees, hflip):
    path = write_video(tmp_path / "a.mp4", [0], display={"degrees": degrees, "hflip": hflip})
    [(_, frame)] = Video(path).read_frames()
    expected = np.rot90(FRAME, degrees // 90)[:, :: -1 if hflip else 1]
    assert np.abs(frame - expected.astype(int)).mean() < 20


def test_video_writer_keeps_timestamps_for_varying_frame_sizes(tmp_path):
    with open_video_writer(tmp_path / "a.mp4", 29.97) as write:
        for index, time in enumerate(VARIABLE_TIMES):
            write(FRAME[: 47 - index, :63], time)
    assert read_times(tmp_path / "a.mp4") == pytest.approx(VARIABLE_TIMES)
