"""Size priors, and their effect on detections."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

from once_d2.codes.sizes import compute_size_priors, get_mean_size, sum_sizes

from .scenes import make_examples, make_scene

sides = st.floats(8, 400)


def sum_square_sizes(*sides, image_side=500.0):
    boxes = torch.tensor([[0.0, 0, side, side] for side in sides])
    return sum_sizes(boxes, torch.full((len(sides),), image_side))[None]


def draw_bead_rows(seed):
    """Three rows of six beads on a noisy background, with the boxes of the rows and of the beads."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(170, 215, (48, 60, 3), dtype=np.uint8)).resize((480, 384))
    starts = np.c_[rng.integers(10, 290, 3), 128 * np.arange(3) + rng.integers(10, 70, 3)].tolist()
    beads = [[x + 28 * index, y, x + 28 * index + 26, y + 26] for x, y in starts for index in range(6)]
    for box in beads:
        ImageDraw.Draw(image).ellipse(box, "teal", "black", 2)
    return np.array(image), {"row": [[x, y, x + 166, y + 26] for x, y in starts], "bead": beads}


def compute_best_ious(detections, expected):
    return box_iou(torch.tensor(expected), torch.cat([detections.pred_boxes.tensor, torch.zeros(1, 4)])).amax(1)


@given(sides, st.floats(4, 64))
def test_size_prior_has_geometric_mean_deviation_and_count(side, pixels_per_cell):
    prior = compute_size_priors(sum_square_sizes(*[side / 2, side * 2] * 3), pixels_per_cell, 500)[0]
    expected = [math.log(side / pixels_per_cell)] * 3 + [math.log(2)] * 3 + [1 / 6, 0]
    assert prior.tolist() == pytest.approx(expected, abs=1e-4)


@given(sides, st.floats(1.5, 8), st.sampled_from([-1, 1]))
def test_size_prior_for_other_image_size_is_intermediate_with_ambiguity(side, ratio, power):
    prior = compute_size_priors(sum_square_sizes(side), 1, 500 * ratio**power)[0]
    assert prior[2].exp() == pytest.approx(side * math.sqrt(ratio**power), rel=1e-3)
    assert prior[7] == pytest.approx(math.log(ratio) / 2, rel=1e-3)


def test_size_prior_for_unknown_size_is_zero():
    unknown = torch.zeros(1, 3, 4, dtype=torch.float64)
    assert not compute_size_priors(unknown, 16, 500).any()
    assert get_mean_size(unknown).isinf().all()
    assert get_mean_size(sum_square_sizes(30)) == pytest.approx(30)


@pytest.mark.parametrize("name", ["row", "bead"])
@pytest.mark.slow
def test_detect_follows_example_size_for_whole_or_parts(detector, name):
    detector.enroll(name, [(image, boxes[name]) for image, boxes in map(draw_bead_rows, range(3))])
    for image, boxes in map(draw_bead_rows, range(10, 13)):
        detections = detector.detect(image)
        (other,) = set(boxes) - {name}
        assert (compute_best_ious(detections, boxes[name]) > 0.5).float().mean() > 0.7
        assert (compute_best_ious(detections[:3], boxes[other]) < 0.5).all()


@pytest.mark.parametrize("size", [(128, 96), (1600, 1200)])
@pytest.mark.slow
def test_detect_at_other_resolution_localizes_instances(detector, size):
    detector.enroll("ball", make_examples("ball", range(4)))
    image, boxes = make_scene(9)
    detections = detector.detect(Image.fromarray(image).resize(size))
    assert len(detections) == 2
    assert (compute_best_ious(detections, (np.array(boxes["ball"]) * size[0] / 320).tolist()) > 0.8).all()


@pytest.mark.parametrize("zoom", [0.6, 3])
def test_detect_instance_of_atypical_size_ranks_it_first(detector, zoom):
    image, boxes = draw_bead_rows(0)
    detector.enroll("bead", [(image, boxes["bead"])] * 3)
    pil_image = Image.fromarray(np.random.default_rng(1).integers(170, 215, (48, 60, 3), np.uint8)).resize((480, 384))
    box = [200, 150, 200 + 26 * zoom, 150 + 26 * zoom]
    ImageDraw.Draw(pil_image).ellipse(box, "teal", "black", 2)
    assert compute_best_ious(detector.detect(pil_image, 0.0)[:1], [box]) > 0.5
