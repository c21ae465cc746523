"""The invariant, on the shipped weights: a class is independent of the others."""

import random

import pytest
import torch

from once_d2 import Detector
from once_d2.codes.class_store import get_codes
from once_d2_cli.commands.demo import EXAMPLE_BOXES

from .photos import load_photo
from .runs import load_detector
from .scenes import SHAPES, make_examples, make_scene

EXAMPLES = {name: make_examples(name) for name in SHAPES} | {
    "coin": [(load_photo("coins"), EXAMPLE_BOXES)],
    "face": [(load_photo("astronaut"), [[175, 65, 275, 180]])],
}
QUERIES = {"ball": make_scene(9)[0], "coin": load_photo("coins")[::-1]}


def get_class_outputs(detector, name):
    detections = detector.detect(QUERIES[name], threshold=0.0)
    selected = detections[detections.pred_classes == detector.class_names.index(name)]
    assert len(selected) >= 2
    return (
        get_codes(detector.get_snapshot().classes)[name].cpu().numpy().tobytes(),
        selected.pred_boxes.tensor,
        selected.scores,
    )


def assert_same(now, before):
    assert now[0] == before[0]
    torch.testing.assert_close(now[1], before[1], atol=0.01, rtol=0)
    torch.testing.assert_close(now[2], before[2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.slow
def test_class_outputs_after_enrolling_removing_and_reordering_others_are_unchanged(detector, name):
    detector.enroll(name, EXAMPLES[name])
    alone = get_class_outputs(detector, name)
    rng = random.Random(0)
    for _ in range(2):
        for known in detector.class_names:
            detector.remove(known)
        order = rng.sample(sorted(EXAMPLES), len(EXAMPLES))
        for other in order:
            detector.enroll(other, EXAMPLES[other])
        assert detector.class_names == order
        assert_same(get_class_outputs(detector, name), alone)
        detector.remove(next(other for other in order if other != name))
        assert_same(get_class_outputs(detector, name), alone)


@pytest.mark.parametrize("model", ["once_dinov2_s", "once_dinov2_s_base60", "once_guided_s"])
@pytest.mark.parametrize(("photo_name", "top", "side"), [("chelsea", 240, 10), ("coffee", 340, 12)])
@pytest.mark.slow
def test_tiled_class_leaves_other_classes_unchanged(model, photo_name, top, side):
    detector, photo, passes = load_detector(model, base_classes=True), load_photo(photo_name), []
    records = detector.get_class_records()
    detector.replace_classes({name: records[name] for name in ("teddy bear", "bear", "cup", "spoon", "bowl")})
    detector.enroll("large", [(photo, [[20, 10, 400, 290]])])
    before = detector.detect(photo, threshold=0.0)
    assert len(before) > 0
    detector.enroll("speck", [(photo, [[x, top, x + side, top + side] for x in (40, 95, 150, 210)])])
    with detector.model.backbone.register_forward_hook(lambda *_: passes.append(None)):
        after = detector.detect(photo, threshold=0.0)
    after = after[after.pred_classes != detector.class_names.index("speck")]
    assert len(passes) > 1
    assert len(after) == len(before)
    torch.testing.assert_close(after.scores, before.scores, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("without_backbone_cache")
@pytest.mark.slow
def test_duplicate_class_leaves_detections_unchanged(detector):
    detector.enroll("coin", EXAMPLES["coin"])
    alone = get_class_outputs(detector, "coin")
    detector.enroll("duplicate", EXAMPLES["coin"])
    assert_same(get_class_outputs(detector, "coin"), alone)


def test_base_and_enrolled_classes_leave_each_other_unchanged(detector):
    with_base = load_detector(base_classes=True)
    before = with_base.detect(load_photo("astronaut"), threshold=0.0)
    for each in (detector, with_base):
        each.enroll("coin", EXAMPLES["coin"])
    assert_same(get_class_outputs(with_base, "coin"), get_class_outputs(detector, "coin"))
    after = with_base.detect(load_photo("astronaut"), threshold=0.0)
    after = after[after.pred_classes != with_base.class_names.index("coin")]
    assert after.pred_classes.equal(before.pred_classes)
    torch.testing.assert_close(after.scores, before.scores, atol=1e-4, rtol=0)


def test_enroll_dataset_equals_enrolling_one_class(detector, labels):
    detector.enroll("ball", EXAMPLES["ball"])
    alone = get_class_outputs(detector, "ball")
    detector.remove("ball")
    assert detector.enroll_dataset(labels) == list(SHAPES)
    assert_same(get_class_outputs(detector, "ball"), alone)


def test_class_outputs_after_save_and_load_are_identical(detector, tmp_path):
    for name, class_examples in EXAMPLES.items():
        detector.enroll(name, class_examples)
    detector.save_classes(tmp_path / "classes.safetensors")
    fresh = Detector.load()
    fresh.load_classes(tmp_path / "classes.safetensors")
    assert fresh.class_names == detector.class_names
    for name in QUERIES:
        now, before = get_class_outputs(fresh, name), get_class_outputs(detector, name)
        assert now[0] == before[0]
        assert now[1].equal(before[1])
        assert now[2].equal(before[2])


def test_enroll_leaves_state_dict_unchanged(detector):
    before = {key: value.clone() for key, value in detector.model.state_dict().items()}
    detector.enroll("coin", EXAMPLES["coin"])
    detector.detect(load_photo("coins"))
    after = detector.model.state_dict()
    torch.testing.assert_close(after, before, atol=0, rtol=0)
