"""Box calibration."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from once_d2.codes.box_calibration import calibrate_boxes, compute_box_statistics, solve_box_calibration

PREDICTED = torch.tensor([[40.0, 40, 60, 60]])


def make_box_statistics(width, count=1):
    """Of one image with `count` annotated boxes that are `width` times as wide as the predicted ones."""
    annotated = torch.tensor([[50 - 10 * width, 40, 50 + 10 * width, 60]])
    return compute_box_statistics(annotated.repeat(count, 1), PREDICTED.repeat(count, 1), 100)


def compute_width_ratio(box_statistics):
    x0, _, x1, _ = calibrate_boxes(PREDICTED, solve_box_calibration(box_statistics)[None], 100)[0].tolist()
    return (x1 - x0) / 20


@given(st.floats(0.6, 1.6))
def test_box_calibration_applies_consistent_offset_except_from_one_example(width):
    assert compute_width_ratio(20 * make_box_statistics(width)) == pytest.approx(width, abs=0.04)
    assert compute_width_ratio(make_box_statistics(width)) == pytest.approx(1)


@given(st.floats(1.2, 1.6), st.integers(20, 40))
def test_box_calibration_downweights_boxes_from_one_image(width, count):
    assert compute_width_ratio(make_box_statistics(width, count) + count * make_box_statistics(1 / width)) < 0.97
