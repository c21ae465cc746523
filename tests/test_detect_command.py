"""`once detect`: labels, counts, tracking and masks."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from once_d2.data.media.video import Video, open_video_writer
from once_d2.results.counts import Counts, write_counts

from .color_detector import ColorDetector, render_squares
from .runs import run_once

pytestmark = pytest.mark.usefixtures("in_tmp_directory")

OUTPUT = Path("output/detect")
SQUARES = [("red", 10, 10), ("red", 50, 10), ("blue", 10, 60)]


@pytest.fixture(autouse=True)
def color_detector(monkeypatch):
    detector = ColorDetector(max_region_count=3)
    monkeypatch.setattr("once_d2_cli.commands.common.load_detector_with_classes", lambda args: detector)
    return detector


@pytest.fixture
def video(in_tmp_directory):
    """Three squares move right for 10 frames. The one that starts at x = 50 crosses x = 80."""
    with open_video_writer(Path("a.mp4"), 10) as write_frame:
        for step in range(10):
            write_frame(np.asarray(render_squares([(name, left + 4 * step, top) for name, left, top in SQUARES])))
    return "a.mp4"


def read_counts(path=OUTPUT / "counts.csv"):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))


def read_frame_reports():
    return [json.loads(line) for line in (OUTPUT / "a.mp4.detections.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("options", "expected"), [([], "201"), (["--labels", "separate"], "321")])
def test_detect_image_counts_one_label_for_each_object_by_default(options, expected):
    render_squares(SQUARES).save("a.png")
    assert run_once("detect", "a.png", "--format", "coco", *options) == 0
    rows = [["a.png", "", name, count] for name, count in zip(["red", "green", "blue"], expected, strict=True)]
    assert read_counts() == [["file", "frame", "class", "count"], *rows]
    assert len(json.loads((OUTPUT / "coco/labels.json").read_text())["annotations"]) == sum(map(int, expected))


def test_detect_image_over_the_limit_is_named_and_the_others_are_counted(capsys):
    for name, squares in {"a.png": SQUARES, "b.png": [*SQUARES, ("red", 100, 10)], "c.png": []}.items():
        render_squares(squares).save(name)
    assert run_once("detect", "a.png", "b.png", "c.png") == 1
    assert "b.png: The number of detections is 4" in capsys.readouterr().err
    assert [row[0] for row in read_counts()[1::3]] == ["a.png", "c.png"]


def test_detect_foreign_counts_file_is_not_replaced(capsys):
    render_squares(SQUARES).save("a.png")
    Path("counts.csv").write_text("part,stock\n")
    assert run_once("detect", "a.png", "--output", ".") == 1
    assert "counts.csv was not written by" in capsys.readouterr().err
    assert Path("counts.csv").read_text() == "part,stock\n"


def test_write_counts_formulas_are_escaped():
    write_counts([Counts(Path("=a.png"), 2, {"+é,1": 4})], ["+é,1"], Path("counts.csv"))
    assert read_counts(Path("counts.csv"))[1] == ["'=a.png", "2", "'+é,1", "4"]


def test_detect_video_tracks_and_counts_crossings(video, capsys):
    assert run_once("detect", video, "--line", "80,0,80,100", "--format", "mot") == 0
    assert "Tracked 3 objects in 10 frames." in capsys.readouterr().out
    assert [row[2:] for row in read_counts()] == [
        ["class", "count", "forward", "backward"],
        ["red", "2", "1", "0"],
        ["green", "0", "0", "0"],
        ["blue", "1", "0", "0"],
    ]
    assert [[each["track_id"] for each in report["detections"]] for report in read_frame_reports()] == [[1, 2, 3]] * 10
    assert len((OUTPUT / "a.mp4.mot.txt").read_text().splitlines()) == 30


def test_detect_video_captions_have_track_ids(video, monkeypatch):
    captions = set()
    monkeypatch.setattr("PIL.ImageDraw.ImageDraw.text", lambda draw, xy, text, *options: captions.add(text))
    assert run_once("detect", video) == 0
    assert captions == {"#1 red 0.90", "#2 red 0.90", "#3 blue 0.90"}


def test_detect_video_stride_keeps_indices_and_times(video):
    assert run_once("detect", video, "--stride", 3, "--format", "coco") == 0
    assert [report["frame"] for report in read_frame_reports()] == [0, 3, 6, 9]
    drawn_times = [seconds for seconds, _ in Video(OUTPUT / "a.mp4.detected.mp4").read_frames()]
    assert drawn_times == pytest.approx([0, 0.3, 0.6, 0.9])
    assert len(json.loads((OUTPUT / "a.mp4.coco.json").read_text())["annotations"]) == 12


@pytest.mark.parametrize(("options", "expected_count"), [(["--no-track"], 30), (["--labels", "separate"], 60)])
def test_detect_video_without_tracking_counts_each_frame(video, options, expected_count, capsys):
    assert run_once("detect", video, *options) == 0
    assert f"Made {expected_count} detections in 10 frames." in capsys.readouterr().out
    assert [row[1] for row in read_counts()[1::3]] == [str(index) for index in range(10)]
    assert "track_id" not in read_frame_reports()[0]["detections"][0]


def test_detect_video_existing_labels_are_not_replaced(video):
    assert run_once("detect", video, "--format", "mot") == 0
    (OUTPUT / "a.mp4.mot.txt").write_text("corrected")
    assert run_once("detect", video, "--format", "mot") == 1
    assert (OUTPUT / "a.mp4.mot.txt").read_text() == "corrected"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--line", "80,0,80,100", "--no-track"], "--line needs"),
        (["--format", "mot", "--labels", "separate"], "--format mot needs"),
        (["--format", "yolo"], "use coco or mot"),
        (["--line", "0.5,0,0.5,1"], "in pixels"),
        (["--line", "500,0,500,100"], "outside the 200x100 frame"),
        (["--threshold", "2"], "--threshold must be"),
    ],
)
def test_detect_invalid_video_option_writes_nothing(video, options, message, capsys):
    assert run_once("detect", video, *options) == 1
    assert message in capsys.readouterr().err
    assert not [path for path in OUTPUT.rglob("*") if path.is_file()]


@pytest.mark.parametrize("options", [["--stride", "0"], ["--line", "1,2,3"], ["--max-lost-seconds", "nan"]])
def test_detect_malformed_video_option_is_a_usage_error(options):
    with pytest.raises(SystemExit, match="2"):
        run_once("detect", "a.mp4", *options)


@pytest.mark.slow
def test_detect_yolo_obb_implies_masks(color_detector):
    from once_d2.segmentation import Segmenter

    color_detector.segmenter = Segmenter()
    render_squares(SQUARES[:1]).save("a.png")
    assert run_once("detect", "a.png", "--format", "yolo-obb") == 0
    (detection,) = json.loads((OUTPUT / "detections.json").read_text())[0]["detections"]
    assert detection["area"] == pytest.approx(400, rel=0.15)
    corners = np.loadtxt(OUTPUT / "yolo-obb/labels/a.txt")[1:].reshape(4, 2) * [200, 100]
    assert np.abs(corners - 20) == pytest.approx(np.full((4, 2), 10), abs=1.5)
