"""Classes without stored examples, which the default model gives to the guided head."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from once_d2 import Detector, model_zoo
from once_d2.legacy.fallback import needs_fallback

from .runs import DEFAULT_MODEL, GUIDED_MODEL, load_detector
from .scenes import make_crowd_scene, make_examples, make_scene
from .test_legacy import CLASS_FILE

IMAGE = make_scene(5)[0]


def select_class(detections, name):
    return detections[detections.pred_classes == detections.class_names.index(name)]


@pytest.mark.parametrize("threshold", [None, 0.0])
def test_version_1_classes_get_guided_boxes_and_keypoints_in_same_order(detector, guided_detector, threshold):
    for each in (detector, guided_detector):
        each.load_classes(CLASS_FILE)
    actual, expected = (each.detect(IMAGE, threshold) for each in (detector, guided_detector))
    assert len(expected) >= 2
    assert actual.pred_classes.equal(expected.pred_classes)
    assert actual.pred_boxes.tensor.equal(expected.pred_boxes.tensor)
    torch.testing.assert_close(actual.pred_keypoints[..., :2], expected.pred_keypoints[..., :2], atol=1, rtol=0)
    assert detector.heatmap("ball", IMAGE).equal(guided_detector.heatmap("ball", IMAGE))


@pytest.fixture(scope="module")
def mixed_records():
    """Of two classes with stored examples, and one without."""
    detector, guided_detector = load_detector(), load_detector(GUIDED_MODEL)
    for name in ("ball", "crate"):
        detector.enroll(name, make_examples(name, [0]))
    guided_detector.enroll("cone", make_examples("cone", [0]))
    return detector.get_class_records() | guided_detector.get_class_records()


@settings(max_examples=6)
@given(st.permutations(["ball", "crate", "cone"]), st.floats(0.01, 0.7))
def test_mixed_classes_in_any_order_equal_each_class_alone(mixed_records, names, threshold):
    detector = load_detector()
    detector.replace_classes({name: mixed_records[name] for name in names})
    together = detector.detect(IMAGE, threshold)
    assert together.scores.equal(together.scores.sort(descending=True)[0])
    for name in names:
        detector.replace_classes({name: mixed_records[name]})
        alone = detector.detect(IMAGE, 0.0)
        assert len(alone) >= 2
        torch.testing.assert_close(select_class(together, name).scores, alone.scores[alone.scores >= threshold])


@pytest.mark.parametrize(("summarized_count", "required_count"), [(1, 1), (4, 4), (20, 10)])
def test_needs_fallback_ends_with_enough_stored_examples(detector, guided_detector, summarized_count, required_count):
    image, boxes = make_crowd_scene(0)
    guided_detector.enroll("ball", [(image, boxes[:summarized_count])])
    detector.replace_classes(guided_detector.get_class_records())
    for box in boxes[:required_count]:
        assert needs_fallback(detector.get_class_records()["ball"])
        detector.enroll("ball", [(image, [box])])
    assert not needs_fallback(detector.get_class_records()["ball"])


def test_fallback_is_loaded_only_for_a_class_that_needs_it():
    detector = Detector.load()
    detector.enroll("ball", make_examples("ball", [0]))
    assert len(detector.detect(IMAGE)) == 2
    assert detector.predictor.load_fallback.cache_info().currsize == 0


def test_training_config_has_no_fallback():
    assert model_zoo.get_trained_config(DEFAULT_MODEL).MODEL.ONCE.FALLBACK_MODEL == GUIDED_MODEL
    assert not model_zoo.get_config(DEFAULT_MODEL).MODEL.ONCE.FALLBACK_MODEL
