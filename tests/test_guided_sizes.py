"""The guided head's scalar size priors."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from once_d2.codes.sizes import compute_size_priors
from once_d2.legacy.guided.losses import GroundTruth, sample_size_priors
from once_d2.legacy.guided.sizes import compute_scalar_priors, convert_size_sums
from once_d2.modeling.heads.localization.size_features import (
    compute_scale_features,
    compute_size_residuals,
    compute_window_features,
    convert_size_priors,
)

from .test_sizes import sides, sum_square_sizes


def make_sizes(*sides):
    return convert_size_sums(sum_square_sizes(*sides)[0])[None]


@given(sides, st.floats(4, 64))
def test_scalar_prior_confidence_grows_with_consistent_examples(side, pixels_per_cell):
    one, several, varied = (
        compute_scalar_priors(make_sizes(*each), 500, pixels_per_cell)[0]
        for each in ([side], [side] * 6, [side / 2, side * 2] * 3)
    )
    for expected, _ in (one, several, varied):
        assert expected.exp() == pytest.approx(side / pixels_per_cell, rel=1e-3)
    assert 0 < varied[1] < one[1] < several[1] < 1


@given(sides, st.floats(1.5, 8), st.sampled_from([-1, 1]))
def test_scalar_prior_for_other_image_size_is_intermediate_with_lower_confidence(side, ratio, power):
    same, other = (compute_scalar_priors(make_sizes(*[side] * 6), 500 * each, 1)[0] for each in (1, ratio**power))
    assert other[0].exp() == pytest.approx(side * math.sqrt(ratio**power), rel=1e-3)
    assert other[1] < same[1]


def test_size_features_for_unknown_size_are_zero():
    priors = convert_size_priors(compute_size_priors(torch.zeros(1, 3, 4, dtype=torch.float64), 16, 500))
    assert not compute_scale_features(priors).any()
    assert not compute_window_features(torch.ones(1, 1, 5, 7), priors[None]).any()
    assert not compute_size_residuals(torch.tensor([[1.0, 2, 4, 4]]), priors).any()


def test_sample_size_priors_follow_ground_truth_without_leaking_presence():
    torch.manual_seed(0)
    boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 8, 8], [0, 0, 0, 0]]).expand(4000, -1, -1)
    ground_truth = GroundTruth(boxes, torch.tensor([0, 1, -1]).expand(4000, -1))
    expected, confidences = sample_size_priors(ground_truth, 3, 0.8).unbind(2)
    assert expected.mean(0).exp().tolist() == pytest.approx([2, 8, 4], rel=0.05)
    assert (confidences > 0).float().mean(0).tolist() == pytest.approx([0.8] * 3, abs=0.03)
    assert confidences[:, 2].mean() == pytest.approx(confidences[:, :2].mean().item(), abs=0.03)
    assert not sample_size_priors(ground_truth, 3, 0).any()
    assert not sample_size_priors(GroundTruth(boxes[:, 2:], ground_truth.classes[:, 2:]), 3, 0.8).any()
