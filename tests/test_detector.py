import os
import re
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision.ops import box_iou

from once_d2 import model_zoo
from once_d2.codes.class_file import read_class_file, write_class_file
from once_d2.codes.class_store import get_codes
from once_d2.data.transforms.input_mapper import InputMapper
from once_d2.errors import ClassFileError, ImageError, LabelError

from .photos import load_photo
from .runs import load_detector
from .scenes import make_examples, make_scene

IMAGE, BOXES = make_scene(3)


@pytest.fixture(scope="module")
def ball_records():
    detector = load_detector()
    detector.enroll("ball", make_examples("ball", [0]))
    return detector.get_class_records()


@pytest.fixture
def enrolled_detector(detector, ball_records):
    """A detector with one class, which the test must leave unchanged."""
    detector.replace_classes(ball_records)
    parameters = detector.get_snapshot().classes["ball"]
    code = parameters.code.clone()
    yield detector
    assert detector.get_class_records() == {"ball": parameters.record}
    assert get_codes(detector.get_snapshot().classes)["ball"].equal(code)


def test_detect_without_classes_returns_empty_instances(detector):
    detections = detector.detect(IMAGE)
    assert len(detections) == 0
    assert detections.image_size == (240, 320)
    assert detections.pred_classes.dtype == torch.int64


@pytest.mark.parametrize("size", [(320, 240), (1500, 1100), (900, 500)])
@pytest.mark.slow
def test_detect_resized_image_returns_boxes_in_its_pixels(enrolled_detector, size):
    resized = Image.fromarray(IMAGE).resize(size)
    expected = torch.tensor(BOXES["ball"]) * torch.tensor([size[0] / 320, size[1] / 240] * 2)
    detections = enrolled_detector.detect(resized, threshold=0.0)
    assert detections.image_size == size[::-1]
    assert (box_iou(expected, detections.pred_boxes.tensor[:2]).amax(1) > 0.65).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (3000, 2), (13, 15)])
@pytest.mark.slow
def test_detect_extreme_image_shape_keeps_image_size(enrolled_detector, shape):
    assert enrolled_detector.detect(np.full(shape, 128, np.uint8), threshold=0.0).image_size == shape


def test_guided_detect_with_threshold_only_filters_exactly(guided_detector):
    guided_detector.enroll("ball", make_examples("ball"))
    everything, default = guided_detector.detect(IMAGE, threshold=0.0), guided_detector.detect(IMAGE)
    assert len(default) >= 2
    assert default.scores.equal(everything.scores[everything.scores >= guided_detector.default_threshold])


def test_detect_with_threshold_only_filters(enrolled_detector):
    everything, default = enrolled_detector.detect(IMAGE, threshold=0.0), enrolled_detector.detect(IMAGE)
    assert everything.scores.equal(everything.scores.sort(descending=True).values)
    assert len(default) >= 2
    # The networks see another number of boxes at once, which changes the rounding.
    expected = everything.scores[everything.scores >= enrolled_detector.default_threshold]
    torch.testing.assert_close(default.scores, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("threshold", [-0.1, 50, float("nan")])
def test_detect_with_invalid_threshold_raises(enrolled_detector, threshold):
    with pytest.raises(ValueError, match="from 0 to 1"):
        enrolled_detector.detect(IMAGE, threshold)


@pytest.mark.parametrize("name", ["ball", "new"])
@pytest.mark.parametrize("content", [None, b"", b"not an image", b"\x89PNG\r\n\x1a\n\0\0"])
def test_enroll_and_detect_with_bad_image_name_the_file(enrolled_detector, tmp_path, name, content):
    path = tmp_path / "bad.png"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ImageError, match="bad.png"):
        enrolled_detector.enroll(name, [(IMAGE, BOXES["cone"]), (path, [[1, 1, 9, 9]])])
    with pytest.raises(ImageError, match="bad.png"):
        enrolled_detector.detect(path)


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([[5, 5, 5, 50]], "no area"),
        ([[50, 50, 10, 10]], "no area"),
        ([[10, 10, 50, 50], [320, 0, 400, 50]], "no area"),
        ([[-30, -30, 0, 0]], "no area"),
        ([[0.1, 0.1, 0.5, 0.5]], "fractions"),
        ([[0, 0, float("nan"), 5]], "not finite"),
        ([], "one or more"),
        ([1, 2, 30, 40], "shape [4]"),
        ([[1, 2, 3]], "shape [1, 3]"),
        ([["a", 2, 3, 4]], "x0, y0, x1, y1"),
        (None, "x0, y0, x1, y1"),
    ],
)
def test_enroll_with_bad_boxes_changes_nothing(enrolled_detector, boxes, cause):
    with pytest.raises(LabelError, match=re.escape(cause)):
        enrolled_detector.enroll("ball", [(IMAGE, BOXES["cone"]), (IMAGE, boxes)])


@pytest.mark.parametrize(
    ("name", "class_examples", "source"),
    [
        (" ", make_examples("ball"), None),
        (3, make_examples("ball"), None),
        ("new", [], None),
        ("new", None, None),
        ("new", ("a.jpg", [[1, 1, 9, 9]]), None),
        ("new", make_examples("ball"), "magic"),
        ("ball", make_examples("ball"), "prototype"),
    ],
)
def test_enroll_with_bad_name_examples_or_source_changes_nothing(enrolled_detector, name, class_examples, source):
    with pytest.raises(ValueError):
        enrolled_detector.enroll(name, class_examples, source=source)


def test_enroll_dataset_with_missing_image_changes_nothing(enrolled_detector, labels):
    (labels.parent / "1.png").unlink()
    with pytest.raises(ImageError, match="1.png"):
        enrolled_detector.enroll_dataset(labels)


def test_remove_unknown_class_raises(enrolled_detector):
    with pytest.raises(LabelError, match="'cone'"):
        enrolled_detector.remove("cone")


def test_load_classes_with_invalid_file_changes_nothing(enrolled_detector, guided_detector, tmp_path):
    path = tmp_path / "classes"
    enrolled_detector.save_classes(path)
    whole, tensors = path.read_bytes(), {key: value.clone() for key, value in load_file(path).items()}
    records, fingerprint = read_class_file(path)
    ball = records["ball"]

    def assert_refused(cause):
        with pytest.raises(ClassFileError, match=cause) as error:
            enrolled_detector.load_classes(path)
        assert str(path) in str(error.value)

    def replace_statistics(**changes):
        guided_detector.enroll("summarized", make_examples("ball", [0]))
        statistics = guided_detector.get_class_records()["summarized"].statistics
        return {"fine": ball, "bad": type(ball)(ball.source, 1, statistics | changes)}

    for length in (0, 7, 100, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert_refused("Cannot read")
    newer = bytes(tensors["manifest"].tolist()).replace(b'"version": 2', b'"version": 3')
    save_file(tensors | {"manifest": torch.tensor(list(newer), dtype=torch.uint8)}, path)
    assert_refused("version 3")
    save_file(load_file(model_zoo.get_checkpoint_url("once_dinov2_s")), path)
    assert_refused("not a list of classes")
    write_class_file(path, {"new": ball}, "another backbone")
    assert_refused("another backbone")
    write_class_file(path, replace_statistics(object_sum=torch.zeros(5)), fingerprint)
    assert_refused("damaged")
    write_class_file(path, replace_statistics(object_sum=torch.full((384,), torch.nan)), fingerprint)
    assert_refused("non-finite code")
    write_class_file(path, {"new": ball, "ball": type(ball)(ball.source, 9, ball.statistics)}, fingerprint)
    assert_refused("already enrolled")


def test_save_classes_on_full_disk_keeps_old_file(enrolled_detector, tmp_path, monkeypatch):
    path = tmp_path / "classes"
    path.write_bytes(b"old")

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        enrolled_detector.save_classes(path, overwrite=True)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_load_classes_with_other_head_on_same_backbone_detects(enrolled_detector, tmp_path):
    enrolled_detector.save_classes(tmp_path / "classes")
    other = load_detector("once_dinov2_s_base60")
    other.load_classes(tmp_path / "classes")
    assert (box_iou(torch.tensor(BOXES["ball"]), other.detect(IMAGE).pred_boxes.tensor).amax(1) > 0.65).all()


def test_save_classes_writes_base_class_only_after_enrollment(tmp_path):
    detector = load_detector(base_classes=True)
    assert "cup" in {detector.class_names[label] for label in detector.detect(load_photo("coffee")).pred_classes}
    detector.enroll("sports ball", make_examples("ball", [0]))
    detector.save_classes(tmp_path / "classes")
    assert list(read_class_file(tmp_path / "classes")[0]) == ["sports ball"]
    fresh = load_detector(base_classes=True)
    fresh.load_classes(tmp_path / "classes")
    assert fresh.class_names == detector.class_names
    torch.testing.assert_close(*(get_codes(each.get_snapshot().classes) for each in (fresh, detector)), atol=0, rtol=0)


@pytest.mark.parametrize("reused", ["array", "pages"])
def test_detect_each_with_reused_frame_object_matches_detect(detector, tmp_path, monkeypatch, reused):
    frames, prepare, read = [make_scene(seed)[0] for seed in (3, 4, 5)], InputMapper.__call__, threading.Event()
    detector.enroll("ball", make_examples("ball"))
    expected = [detector.detect(frame).scores.tolist() for frame in frames[:2]]
    first, *others = map(Image.fromarray, frames)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=others)

    def generate_frames():
        with Image.open(tmp_path / "pages.tif") as pages:
            buffer = np.empty_like(frames[0])
            for number in range(2):
                buffer[:] = frames[number]
                pages.seek(number)
                pages.load()
                if number:
                    read.set()
                yield buffer if reused == "array" else pages

    monkeypatch.setattr(InputMapper, "__call__", lambda *given: read.wait(30) and prepare(*given))
    assert [detections.scores.tolist() for detections in detector.detect_each(generate_frames())] == expected
    assert expected[0] != expected[1]
