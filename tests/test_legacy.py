"""Model directories and class files of version 1."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from once_d2 import Detector, model_zoo
from once_d2.adaptation import adapt
from once_d2.codes.box_calibration import compute_box_statistics
from once_d2.codes.class_file import read_class_file
from once_d2.codes.sizes import sum_sizes
from once_d2.data import read_labels
from once_d2.legacy.class_file import migrate_size_sums

from .runs import run_once
from .scenes import make_examples, make_scene

CLASS_FILE = Path(__file__).with_name("classes_version_1.safetensors")
# A small guided model that release 0.1.0 trained on `scenes`. detections.json is that release's result for `enrolled`.
MODEL_DIRECTORY = Path(__file__).with_name("model_version_1")


@pytest.fixture(scope="module")
def _enrolled():
    cfg = model_zoo.get_trained_config(MODEL_DIRECTORY, "cpu")
    cfg.MODEL.ONCE.PRECISION = "fp32"
    detector = Detector(cfg, base_classes=True)
    detector.load_classes(CLASS_FILE)
    detector.enroll("new", make_examples("cone"), negatives=make_examples("crate", [0]))
    return detector


@pytest.fixture
def enrolled(_enrolled):
    return _enrolled.copy()


def test_version_1_model_directory_gives_released_detections(enrolled):
    names, scores, boxes = zip(*json.loads((MODEL_DIRECTORY / "detections.json").read_text()), strict=True)
    detections = enrolled.detect(make_scene(20)[0], 0.3)
    assert tuple(enrolled.class_names[label] for label in detections.pred_classes) == names
    torch.testing.assert_close(detections.scores, torch.tensor(scores), atol=5e-3, rtol=0)
    torch.testing.assert_close(detections.pred_boxes.tensor, torch.tensor(boxes), atol=0.5, rtol=0)


@pytest.mark.slow
def test_version_1_model_export_matches_detect(enrolled, in_tmp_directory):
    enrolled.save_classes("classes.safetensors")
    assert run_once("export", "--model", MODEL_DIRECTORY, "--base-classes") == 0
    program = """
import sys, numpy as np, onnxruntime
saved, session = np.load("output/export/classes.npz"), onnxruntime.InferenceSession("output/export/detect.onnx")
inputs = {key: saved[key] for key in ("codes", "styles", "matches", "sizes")} | {"size": np.float32([320, 240])}
inputs |= {"image": np.load("image.npy"), "threshold": np.array(0.3, np.float32)}
print(session.run(["scores"], inputs)[0].tolist())
"""
    np.save("image.npy", enrolled.predictor.mapper(make_scene(20)[0])["image"].permute(1, 2, 0).contiguous().numpy())
    scores = json.loads(subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout)
    torch.testing.assert_close(torch.tensor(scores), enrolled.detect(make_scene(20)[0], 0.3).scores, atol=5e-3, rtol=0)


@pytest.mark.slow
def test_version_1_model_after_adapt_opens_version_2_class_file(detector, labels, tmp_path):
    detector.enroll("ball", make_examples("ball"), negatives=make_examples("cone", [0]))
    detector.save_classes(tmp_path / "classes")
    adapt(MODEL_DIRECTORY, read_labels(labels).sample(1, seed=0), tmp_path / "adapted", steps=2)
    adapted = Detector.load(tmp_path / "adapted")
    adapted.load_classes(tmp_path / "classes")
    image, boxes = make_scene(5)
    assert box_iou(torch.tensor(boxes["ball"]), adapted.detect(image, 0.0).pred_boxes.tensor[:2]).amax(1).min() > 0.5


@pytest.mark.slow
def test_version_1_class_accepts_examples_and_saves_as_version_2(detector, tmp_path):
    detector.load_classes(CLASS_FILE)
    original, (image, boxes) = dict(detector.get_class_records()), make_scene(5)
    assert detector.list_examples("ball") == []
    detector.enroll("ball", make_examples("ball", [2]), negatives=make_examples("crate", [2]))
    assert [example.kind for example in detector.list_examples("ball")] == ["positive"] * 2 + ["negative"] * 2
    assert detector.get_class_records()["ball"].examples == 6
    detections = detector.detect(image)
    assert box_iou(torch.tensor(boxes["ball"]), detections.pred_boxes.tensor).amax(1).min() > 0.8

    detector.save_classes(tmp_path / "classes")
    assert b'"version": 2' in (tmp_path / "classes").read_bytes()
    assert read_class_file(tmp_path / "classes")[0] == detector.get_class_records()
    for _ in range(4):
        detector.remove_example("ball", 0)
    assert detector.get_class_records() == original


@given(st.lists(st.floats(8, 400), min_size=1, max_size=8), st.floats(0.2, 5), st.floats(400, 4000))
def test_migrate_size_sums_equals_sums_of_boxes(sides, aspect, image_side):
    boxes = torch.tensor([[0, 0, side * aspect, side] for side in sides])
    box_statistics = sum(compute_box_statistics(box[None], None, image_side) for box in boxes)
    expected = sum_sizes(boxes, torch.full((len(sides),), image_side))
    torch.testing.assert_close(migrate_size_sums(box_statistics), expected, atol=1e-3, rtol=1e-4)
