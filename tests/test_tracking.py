"""Track ids, unique counts and line crossings."""

import gc
import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from once_d2.data.datasets.counting_scenes import BELT_CLASSES, Belt
from once_d2.errors import ImageError, LimitError
from once_d2.tracking import Tracker, write_coco, write_mot
from once_d2.tracking.tracks import Track

from .color_detector import CLASS_NAMES, ColorDetector, create_result, render_squares
from .test_video import write_video

VERTICAL_LINE = (100, 0, 100, 100)


def render_path(lefts, name="red", **options):
    """One square, which is absent where its left edge is None."""
    return [render_squares([] if left is None else [(name, left, 40)], **options) for left in lefts]


def run_tracker(frames, stride=1, **options):
    tracker = Tracker(ColorDetector(), **options)
    return tracker, list(tracker.track(frames, stride=stride, frame_rate=10))


def get_track_ids(results):
    return [frame.detections.track_ids.tolist() for frame in results]


def test_track_moving_objects_keep_their_ids_from_the_first_frame():
    frames = [render_squares([("red", 5 * step, 10), ("blue", 150 - 5 * step, 60)]) for step in range(10)]
    tracker, results = run_tracker(frames)
    assert get_track_ids(results) == [[1, 2]] * 10
    assert tracker.get_counts() == {"red": 1, "green": 0, "blue": 1}


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(1, 2))
def test_track_belt_with_entries_exits_and_occlusions_counts_exactly(seed, stride):
    rng = np.random.default_rng(seed)
    # ColorDetector would report an object behind a narrower bar as two, which is a documented limit.
    speed, bar = int(rng.integers(3, 8)), (90, 90 + int(rng.integers(20, 35)))
    starts = [
        (str(rng.choice(CLASS_NAMES)), int(left), top)
        for top in (5, 40, 75)
        for left in 60 - np.cumsum(rng.integers(30, 70, 3))
    ]
    steps = range(0, 360, speed)
    frames = [render_squares([(name, left + step, top) for name, left, top in starts], bar) for step in steps]
    tracker, _ = run_tracker(frames, stride, line=VERTICAL_LINE)
    expected = {name: sum(each[0] == name for each in starts) for name in CLASS_NAMES}
    assert tracker.get_counts() == expected
    assert tracker.get_crossings() == {name: (count, 0) for name, count in expected.items()}


def test_track_label_flicker_counts_once_for_the_majority_class():
    names = ["green", "red", "red", "green", "red", "red"]
    tracker, _ = run_tracker([render_squares([(name, 50, 40)]) for name in names])
    assert tracker.get_counts() == {"red": 1, "green": 0, "blue": 0}


@pytest.mark.parametrize(("min_frames", "expected_id"), [(1, 1), (2, 1), (3, -1)])
def test_track_brief_detection_counts_only_from_min_frames(min_frames, expected_id):
    tracker, results = run_tracker(render_path([None, 50, 50, None, None]), min_frames=min_frames)
    assert get_track_ids(results) == [[], [expected_id], [expected_id], [], []]
    assert tracker.get_counts()["red"] == (expected_id == 1)


@pytest.mark.parametrize(("max_lost_seconds", "expected_count"), [(1.0, 1), (0.3, 2)])
def test_track_gap_longer_than_max_lost_seconds_starts_a_new_track(max_lost_seconds, expected_count):
    tracker, _ = run_tracker(render_path([50] * 4 + [None] * 6 + [50] * 4), max_lost_seconds=max_lost_seconds)
    assert tracker.get_counts()["red"] == expected_count


def test_track_low_scores_continue_a_track_past_max_lost_seconds():
    class FadingDetector(ColorDetector):
        def detect_each(self, images, *options, **named_options):
            for image, score in zip(images, [0.9] * 3 + [0.4] * 6 + [0.9] * 3, strict=True):
                yield create_result([(image.getbbox(), 0, score)])

    tracker = Tracker(FadingDetector(), max_lost_seconds=0.2)
    assert get_track_ids(tracker.track(render_path([50] * 12), frame_rate=10)) == [[1]] * 3 + [[]] * 6 + [[1]] * 3


def test_track_detections_below_threshold_are_not_reported():
    tracker, results = run_tracker(render_path([50] * 4), threshold=0.95)
    assert get_track_ids(results) == [[]] * 4
    assert tracker.get_counts()["red"] == 0


@pytest.mark.parametrize(("threshold", "expected"), [(0.5, [0.9, 0.6, 0]), (0.7, [0.9, 0, 0])])
def test_track_all_labels_gives_those_that_reach_the_threshold(threshold, expected):
    _, (frame,) = run_tracker(render_path([50]), threshold=threshold, all_labels=True)
    assert frame.detections.class_scores[0].tolist() == pytest.approx(expected)


def test_track_stride_keeps_frame_indices_and_times():
    _, results = run_tracker(iter(render_path(range(0, 35, 5))), stride=3)
    assert [(frame.index, frame.seconds) for frame in results] == [(0, 0), (3, 0.3), (6, 0.6)]


def test_track_reused_frame_buffer_is_copied():
    def fill_buffer():
        buffer = np.zeros((100, 200, 3), np.uint8)
        for frame in render_path(range(0, 25, 5)):
            buffer[:] = frame
            yield buffer

    _, results = run_tracker(fill_buffer())
    assert [frame.image.getbbox()[0] for frame in results] == list(range(0, 25, 5))


def test_track_endless_stream_releases_finished_tracks():
    tracker = Tracker(ColorDetector(), max_lost_seconds=0.1)
    for _ in itertools.islice(tracker.track(itertools.cycle(render_path([50] * 3 + [None] * 5)), frame_rate=10), 158):
        pass
    assert tracker.get_counts()["red"] == 20
    gc.collect()
    assert sum(type(each) is Track for each in gc.get_objects()) <= 1


def test_track_second_call_restarts_ids_and_counts():
    tracker, _ = run_tracker(render_path([50] * 3))
    assert get_track_ids(tracker.track(render_path([50] * 3, "blue"))) == [[1]] * 3
    assert tracker.get_counts() == {"red": 0, "green": 0, "blue": 1}


@pytest.mark.parametrize(
    ("lefts", "line", "expected"),
    [
        (range(50, 130, 5), VERTICAL_LINE, (1, 0)),
        (range(130, 50, -5), VERTICAL_LINE, (0, 1)),
        (range(50, 130, 5), (100, 100, 100, 0), (0, 1)),
        ([*range(60, 120, 5), *range(120, 60, -5)], VERTICAL_LINE, (1, 1)),
        ([88, 92] * 6, VERTICAL_LINE, (0, 0)),
        (range(50, 130, 5), (100, 0, 100, 30), (0, 0)),
    ],
    ids=["forward", "backward", "reversed_line", "return", "jitter", "beside_the_segment"],
)
def test_get_crossings_path_gives_forward_and_backward_counts(lefts, line, expected):
    tracker, _ = run_tracker(render_path(lefts), line=line)
    assert tracker.get_crossings()["red"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"line": (0.5, 0, 0.5, 1)}, "in pixels"),
        ({"line": (1, 2, 3)}, "four finite numbers"),
        ({"line": (300, 0, 300, 100)}, "outside the 200x100 frame"),
        ({"stride": 0}, "stride"),
        ({"min_frames": 0}, "min_frames"),
        ({"max_lost_seconds": float("nan")}, "max_lost_seconds"),
        ({"threshold": 1.5}, "threshold"),
    ],
)
def test_tracker_invalid_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        run_tracker(render_path([50]), **options)


def test_track_too_many_detections_raises_limit_error(monkeypatch):
    monkeypatch.setattr("once_d2.limits.TRACKED_OBJECTS_PER_FRAME", 1)
    with pytest.raises(LimitError, match="is 2, and the limit is 1"):
        run_tracker([render_squares([("red", 0, 0), ("red", 50, 0)])])


def test_track_truncated_file_raises_after_its_frames(tmp_path):
    path = write_video(tmp_path / "a.mkv", codec="mpeg4")
    assert len(list(Tracker(ColorDetector()).track(str(path)))) == 20
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    with pytest.raises(ImageError, match="a.mkv breaks off"):
        list(Tracker(ColorDetector()).track(path))


def test_write_mot_rows_count_from_one_and_omit_untracked_detections(tmp_path):
    frames = [render_squares([("blue", 10, 40)] + [("red", 150, 0)] * (index == 0)) for index in range(3)]
    write_mot([frame.to_report() for frame in run_tracker(frames)[1]], CLASS_NAMES, tmp_path / "a.txt")
    expected = [f"{frame},1,11.00,41.00,20.00,20.00,0.9,3,-1,-1" for frame in (1, 2, 3)]
    assert (tmp_path / "a.txt").read_text().splitlines() == expected


def test_write_coco_loads_in_pycocotools_with_track_ids(tmp_path):
    _, results = run_tracker(render_path([10] * 5), stride=2)
    write_coco((frame.to_report() for frame in results), CLASS_NAMES, tmp_path / "a.json")
    coco = COCO(tmp_path / "a.json")
    assert [(each["image_id"], each["track_id"]) for each in coco.anns.values()] == [(1, 1), (3, 1), (5, 1)]
    assert coco.imgs[3]["file_name"] == "frame_000002.png"
    assert json.loads((tmp_path / "a.json").read_text())["info"] == {"model_labelled": ["once_d2"]}


@pytest.mark.slow
def test_track_generated_belt_with_the_default_model_counts_exactly(detector):
    for name in BELT_CLASSES:
        detector.enroll(name, Belt(100).sample_examples(name, 5))
    belt, tracker = Belt(0, frame_count=20), Tracker(detector)
    assert len(list(tracker.track(belt.render_images(), frame_rate=belt.frame_rate))) == 20
    assert Counter(tracker.get_counts()) == Counter(belt.object_classes)
