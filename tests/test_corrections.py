"""What the examples determine besides appearance: box calibration, negatives, and the scale of tiles."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

from once_d2 import model_zoo
from once_d2.structures.tiles import ScalePolicy, make_tiles

from .photos import load_photo
from .runs import DEFAULT_MODEL, GUIDED_MODEL, load_detector
from .scenes import make_crowd_scene, make_examples, make_scene

GUIDED_POLICY = ScalePolicy.from_config(model_zoo.get_config("once_guided_s"))
POLICY = ScalePolicy.from_config(model_zoo.get_config("Base-DINOv2"))


def compute_best_ious(detections, boxes):
    """Each box's best IoU with a detection."""
    return box_iou(torch.tensor(boxes).float(), torch.cat([detections.pred_boxes.tensor, torch.zeros(1, 4)])).amax(1)


def draw_hard_negatives(seed, real=True, color="royalblue"):
    """A crowd in which half of the balls, or all, have `color`: the image, the red ones' boxes and the others'."""
    image, boxes = make_crowd_scene(seed)
    pil_image, count = Image.fromarray(image), 10 * real
    for box in boxes[count:]:
        ImageDraw.Draw(pil_image).ellipse(box, color, "black", 2)
    return np.array(pil_image), boxes[:count], boxes[count:]


@pytest.mark.slow
def test_enroll_loose_boxes_enlarges_only_that_class(detector):
    margins = np.array([-12, -12, 12, 12])
    detector.enroll("loose", [(image, boxes + margins) for image, boxes in make_examples("ball", range(4))])
    detector.enroll("tight", make_examples("ball", range(4)))
    image, boxes = make_scene(7)
    detections = detector.detect(image)
    assert (
        compute_best_ious(
            detections[detections.pred_classes == 0], (boxes["ball"] + margins).clip(0, [320, 240] * 2)
        ).min()
        > 0.8
    )
    assert compute_best_ious(detections[detections.pred_classes == 1], boxes["ball"]).min() > 0.85


@pytest.mark.parametrize("keyword", ["negatives", "background"])
@pytest.mark.parametrize(("model", "color"), [(DEFAULT_MODEL, "brown"), (GUIDED_MODEL, "royalblue")])
@pytest.mark.slow
def test_enroll_negatives_removes_false_positives_of_that_class(model, color, keyword):
    detector = load_detector(model)
    (plain, balls), (image, red, similar) = make_crowd_scene(0), draw_hard_negatives(1, color=color)
    for name in ("corrected", "untouched"):
        detector.enroll(name, [(plain, balls[:5])])
    other, _, wrong = draw_hard_negatives(2, real=False, color=color)
    detector.enroll("corrected", **{keyword: [(other, wrong[:5])] if keyword == "negatives" else [other]})
    detections = detector.detect(image)
    corrected, untouched = (detections[detections.pred_classes == label] for label in (0, 1))
    assert (compute_best_ious(untouched, similar) > 0.5).sum() >= 8
    assert (compute_best_ious(corrected, similar) > 0.5).sum() == 0
    assert (compute_best_ious(corrected, red) > 0.5).all()


def test_detect_40_pixel_objects_in_4000_pixel_image_leaves_other_classes_unchanged(detector):
    rng = np.random.default_rng(0)
    pil_image = Image.fromarray(rng.integers(150, 215, (75, 200, 3), dtype=np.uint8)).resize((4000, 1500))
    corners = np.argwhere(np.ones((8, 3))) * 500 + rng.integers(0, 460, (24, 2))
    boxes = rng.permutation(np.c_[corners, corners + 40]).tolist()
    for box in boxes[:18]:
        ImageDraw.Draw(pil_image).ellipse(box, "crimson", "black", 2)
    for box in boxes[18:]:
        ImageDraw.Draw(pil_image).rectangle(box, "navy", "gold", 4)
    ImageDraw.Draw(pil_image).polygon([1000, 1000, 1460, 1000, 1230, 540], "green", "black", 9)
    balls = [box for box in boxes[:18] if not (950 < box[0] < 1470 and 490 < box[1] < 1010)]
    detector.enroll("cone", [(pil_image, [[1000, 540, 1460, 1000]])])
    before = detector.detect(pil_image)
    detector.enroll("ball", [(pil_image, balls[:5])], negatives=[(pil_image, boxes[-2:])])
    detections = detector.detect(pil_image)
    assert (compute_best_ious(detections, balls[5:]) > 0.5).float().mean() > 0.9
    assert (detections.pred_classes == 1).sum() < 20
    torch.testing.assert_close(detections[detections.pred_classes == 0].pred_boxes.tensor, before.pred_boxes.tensor)
    assert len(before) == 1


@given(st.integers(50, 9000), st.integers(50, 9000), st.floats(4, 40), st.floats(0, 1), st.floats(0, 1))
def test_make_tiles_typical_object_is_inside_some_tile(height, width, scale, x, y):
    side = min(5 * scale, height, width)
    x0, y0 = x * (width - side), y * (height - side)
    tiles = np.array([tile.box for tile in make_tiles(height, width, scale, 14)])
    assert ((tiles - [x0, y0, x0 + side, y0 + side]) * [-1, -1, 1, 1] >= -1e-6).all(1).any()


@pytest.mark.slow
def test_detect_absent_small_class_runs_no_tiles(detector):
    image, boxes = make_crowd_scene(0)
    large = np.pad(np.asarray(Image.fromarray(image).resize((160, 128))), [(0, 352), (0, 480), (0, 0)], "median")
    detector.enroll("ball", [(large, np.array(boxes[:5]) / 3)])
    passes = []
    with detector.model.backbone.register_forward_hook(lambda *_: passes.append(None)):
        assert len(detector.detect(load_photo("chelsea").repeat(2, 0).repeat(2, 1)[:480, :640])) == 0
        assert len(passes) == 1
        assert (compute_best_ious(detector.detect(large), np.array(boxes) / 3) > 0.5).sum() >= 18
        assert len(passes) > 2


@pytest.mark.slow
def test_detect_small_class_runs_only_tiles_with_a_response(detector):
    image, boxes = make_crowd_scene(0)
    corner = np.asarray(Image.fromarray(image).resize((160, 128)))
    large = np.pad(corner, [(0, 352), (0, 480), (0, 0)], "median")
    detector.enroll("ball", [(large, np.array(boxes[:5]) / 3)])
    passes = []
    with detector.model.backbone.register_forward_hook(lambda *_: passes.append(None)):
        detector.detect(large)
        in_one_corner = len(passes)
        detector.detect(np.tile(corner, (4, 4, 1))[:480])
    assert 1 < in_one_corner < (len(passes) - in_one_corner) / 2


@given(st.floats(1, 500))
def test_guided_select_scale_with_one_example_never_enlarges(size):
    assert GUIDED_POLICY.select_scale(size, 16, 480, 640, example_count=1) is None
    assert GUIDED_POLICY.select_scale(min(size, 40), 83, 3000, 4000, example_count=1) == 16


@given(st.floats(1, 500), st.integers(50, 12_000), st.integers(50, 12_000))
def test_select_scale_for_small_objects_stays_within_cell_limits(size, height, width):
    whole_scale = math.sqrt(height * width / 1000)
    if scale := POLICY.select_scale(size, whole_scale, height, width):
        cell_count = height * width / scale**2
        assert size < POLICY.zoom_below * whole_scale
        assert 1000 < cell_count <= POLICY.max_cells + 1
        assert scale >= POLICY.min_pixels_per_cell or cell_count <= POLICY.budget_cells + 1
