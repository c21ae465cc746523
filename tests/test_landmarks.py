import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from once_d2.data import read_labels
from once_d2.data.keypoints import get_flip_indices
from once_d2.errors import LabelError
from once_d2.evaluation.keypoints import KeypointEvaluator
from once_d2.structures.box_ops import find_subpixel_peaks
from once_d2.structures.tiles import make_instance_tile

from .runs import load_detector, run_once
from .scenes import KEYPOINT_NAMES, edit_json, make_examples, make_keypoint_sample, write_keypoint_coco

IMAGE, BOX, POINTS = make_keypoint_sample(9)
CELL = 11  # Pixels of a robot's image along one cell of its tile, roughly.


@pytest.fixture(scope="module")
def robot_records():
    detector = load_detector()
    detector.enroll_landmarks("robot", map(make_keypoint_sample, range(3)), KEYPOINT_NAMES)
    return detector.get_class_records()


@pytest.fixture
def keypoint_detector(detector, robot_records):
    detector.replace_classes(robot_records)
    return detector


def compute_errors(detector, seed, name="robot"):
    image, box, points = make_keypoint_sample(seed)
    return (detector.locate_landmarks(name, image, [box])[0, :, :2] - torch.tensor(points[:, :2])).norm(dim=1)


@pytest.mark.slow
def test_locate_landmarks_has_subcell_error(keypoint_detector):
    results = torch.stack([compute_errors(keypoint_detector, seed) for seed in range(10, 15)])
    assert results.mean() < CELL / 2
    assert results.max() < 1.5 * CELL


def test_detect_with_mixed_keypoint_counts_pads_with_zeros(keypoint_detector):
    before = keypoint_detector.locate_landmarks("robot", IMAGE, [BOX])
    keypoint_detector.enroll("plain", [(IMAGE, [BOX])])
    keypoint_detector.enroll_landmarks("head only", [(IMAGE, BOX, POINTS[:1])])
    assert keypoint_detector.locate_landmarks("robot", IMAGE, [BOX]).equal(before)
    results = keypoint_detector.detect(IMAGE)
    whole, plain, head = (results.pred_keypoints[results.pred_classes == label][0] for label in range(3))
    assert (whole[:, :2] - torch.tensor(POINTS[:, :2])).abs().max() < 1.5 * CELL
    assert (whole[:, 2] > 0.3).all()
    assert not plain.any()
    assert head[0].all()
    assert not head[1:].any()
    assert keypoint_detector.locate_landmarks("robot", IMAGE, []).shape == (0, 4, 3)


def test_locate_landmarks_runs_one_backbone_pass_per_instance(keypoint_detector):
    passes = []
    with keypoint_detector.model.backbone.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0]))):
        keypoint_detector.locate_landmarks("robot", IMAGE, [BOX] * 3)
    assert sum(passes) == 3


def test_enroll_landmarks_ignores_unlabeled_and_uses_occluded_points(detector):
    annotated = [(image, box, points * [1, 1, 0.5]) for image, box, points in map(make_keypoint_sample, range(3))]
    for _, _, points in annotated:
        points[[1, 3]] = [np.nan, 1e6, 0]
    detector.enroll_landmarks("robot", annotated, KEYPOINT_NAMES)
    assert compute_errors(detector, 9)[:3].max() < 2 * CELL  # The left hand is known from the right one's mirror image.
    assert detector.locate_landmarks("robot", IMAGE, [BOX])[0, 3, 2] == 0


def test_keypoints_after_reload_rename_and_more_examples_are_unchanged(keypoint_detector, tmp_path):
    expected = keypoint_detector.locate_landmarks("robot", IMAGE, [BOX])
    keypoint_detector.enroll_landmarks("later", [make_keypoint_sample(0)], KEYPOINT_NAMES)
    keypoint_detector.save_classes(tmp_path / "classes")
    keypoint_detector.replace_classes({})
    keypoint_detector.load_classes(tmp_path / "classes")
    keypoint_detector.rename("robot", "doll")
    keypoint_detector.enroll("doll", make_examples("ball", [0]))
    keypoint_detector.enroll_landmarks("later", map(make_keypoint_sample, (1, 2)))
    assert keypoint_detector.point_names == dict.fromkeys(["doll", "later"], tuple(KEYPOINT_NAMES))
    assert all(keypoint_detector.locate_landmarks(name, IMAGE, [BOX]).equal(expected) for name in ("doll", "later"))


@pytest.mark.parametrize(
    ("points", "names", "cause"),
    [
        (POINTS[:3], None, "expected 4 keypoints"),
        (POINTS[:, :2], None, r"shape \[4, 2\]"),
        (POINTS + [0, 500, 0], None, "far outside"),
        (POINTS * [np.inf, 1, 1], None, "not finite"),
        (POINTS[:2], ["a", "b"], "has the points"),
        (POINTS, ["a"] * 4, "same name"),
        (POINTS, "abcd", "list of non-blank strings"),
        (POINTS * 0, None, "labeled keypoint"),
    ],
)
def test_enroll_landmarks_with_bad_points_changes_nothing(keypoint_detector, points, names, cause):
    detector = keypoint_detector
    before = dict(detector.get_class_records())
    with pytest.raises(LabelError, match=cause):
        detector.enroll_landmarks("robot", [(IMAGE, BOX, points)], names)
    assert detector.get_class_records() == before


@pytest.mark.slow
def test_enroll_landmarks_with_each_source_gives_distinct_filters(detector):
    for source in ("ridge", "sgd", "prototype"):
        detector.enroll_landmarks(source, map(make_keypoint_sample, range(2)), KEYPOINT_NAMES, source=source)
        assert compute_errors(detector, 9, source).max() < 2 * CELL
    assert (
        len({each.keypoint_codes.filters.numpy().tobytes() for each in detector.get_snapshot().classes.values()}) == 3
    )


@pytest.mark.parametrize("model", ["once_r18_base60", "linear_r50_base60"])
@pytest.mark.slow
def test_locate_landmarks_with_linear_heads_is_within_pck_tolerance(model):
    detector = load_detector(model)
    detector.enroll_landmarks("robot", map(make_keypoint_sample, range(3)), KEYPOINT_NAMES)
    assert compute_errors(detector, 9).max() < 0.2 * max(BOX[2] - BOX[0], BOX[3] - BOX[1])


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["nose", "Left eye", "right eye"], [0, 2, 1]),
        (["paw_l", "tail", "paw_r", "L-ear", "R-ear"], [2, 1, 0, 4, 3]),
        (["left eye", "nose"], None),
        (["point_0", "point_1"], None),
    ],
)
def test_flip_indices_follow_keypoint_names(names, order):
    assert get_flip_indices(names) == order


@given(st.floats(1, 10), st.floats(1, 6))
def test_find_subpixel_peaks_recovers_paraboloid_maximum(x, y):
    paraboloid = -((torch.arange(12) - x) ** 2) - (torch.arange(8)[:, None] - y) ** 2
    assert find_subpixel_peaks(paraboloid[None])[0].tolist() == pytest.approx([x, y], abs=1e-4)


@given(st.integers(0, 60), st.integers(0, 40), st.integers(10, 60), st.integers(10, 40))
def test_instance_tile_keeps_box_on_object(x, y, width, height):
    image, box = np.zeros((80, 120, 3), np.uint8), [x, y, x + width, y + height]
    image[y : y + height, x : x + width] = 255
    tile = make_instance_tile(box, 14)
    rows, columns = np.nonzero(tile.extract_pixels(Image.fromarray(image))[..., 0] > 127)
    observed = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(tile.from_image(torch.tensor([box]).float())[0], observed, atol=1.5)


def test_keypoint_evaluator_uses_each_categorys_points_and_sigmas(tmp_path):
    def add_other(coco):
        coco["categories"][0]["sigmas"] = [0.5] * 4
        coco["categories"].append({"id": 0, "name": "stick", "keypoints": ["a", "b"], "sigmas": [0.01] * 2})
        coco["annotations"] += [a | {"category_id": 0, "keypoints": a["keypoints"][:6]} for a in coco["annotations"]]
        coco["annotations"].append({"image_id": 0, "category_id": 0, "bbox": [0, 0, 9, 9]})

    dataset = read_labels(edit_json(write_keypoint_coco(tmp_path / "labels.json", range(3)), add_other))
    expected = [torch.tensor(make_keypoint_sample(seed)[2])[None].float() for seed in range(3)]
    loose, strict = KeypointEvaluator(dataset, "robot"), KeypointEvaluator(dataset, "stick")
    perfect = pytest.approx(dict.fromkeys(["PCK", "AP", "AP50", "AR", "AR50"], 100))
    assert strict.evaluate_in_gt_boxes([each[:, :2] for each in expected]) == perfect
    assert loose.evaluate_in_gt_boxes([each + 10 for each in expected]) == perfect
    assert strict.evaluate_in_gt_boxes([each[:, :2] + 10 for each in expected]) == {
        "PCK": 100,
        "AP": 0,
        "AP50": 0,
        "AR": 0,
        "AR50": 0,
    }
    assert loose.evaluate_in_gt_boxes([each + torch.tensor([[60], [0], [0], [0]]) for each in expected])["PCK"] == 75


@pytest.mark.slow
def test_commands_with_coco_and_yolo_poses_locate_draw_and_evaluate(in_tmp_directory):
    support, test = (
        write_keypoint_coco(Path("coco/labels.json"), [0, 1]),
        write_keypoint_coco(Path("test/labels.json"), [8, 9]),
    )
    Path("yolo").mkdir()
    Path("yolo/data.yaml").write_text(
        json.dumps({"names": ["robot"], "kpt_shape": [4, 3], "kpt_names": {0: KEYPOINT_NAMES}})
    )
    for seed in (0, 1):
        image, box, points = make_keypoint_sample(seed)
        Image.fromarray(image).save(f"yolo/{seed}.png")
        corners = np.reshape(box, (2, 2)) / [320, 240]
        values = [0, *corners.mean(0), *(corners[1] - corners[0]), *(points / [320, 240, 1]).flat]
        Path(f"yolo/{seed}.txt").write_text(" ".join(map(str, values)))
    for name, labels in {"a": support, "b": "yolo/data.yaml"}.items():
        assert run_once("enroll", labels, "--classes", f"{name}.classes") == 0
        assert (
            run_once(
                "detect",
                "test/9.png",
                "--classes",
                f"{name}.classes",
                "--output",
                name,
                "--heatmaps",
                "--format",
                "coco",
            )
            == 0
        )
        points = json.loads(Path(name, "detections.json").read_text())[0]["detections"][0]["points"]
        assert list(points) == KEYPOINT_NAMES
        assert np.abs(np.array(list(points.values())) - POINTS)[:, :2].max() < 1.5 * CELL
    sheet = Image.open("a/9.png.heatmaps0.detected.jpg")
    box = json.loads(Path("b/detections.json").read_text())[0]["detections"][0]["box_xyxy"]
    width, height = make_instance_tile(box, 14).size
    assert sheet.size == ((1 + len(KEYPOINT_NAMES)) * width, height)
    assert read_labels("a/coco/labels.json", "test").categories["robot"] == {"id": 4, "keypoints": KEYPOINT_NAMES}
    assert run_once("evaluate", test, "--classes", "a.classes") == 0
    metrics = json.loads(Path("output/evaluate/metrics.json").read_text())["landmarks"]["robot"]
    assert metrics["true"]["PCK"] == 100
    assert metrics["detected"]["AP50"] == pytest.approx(100)
