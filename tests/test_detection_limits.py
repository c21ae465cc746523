"""No detection that reaches the threshold is dropped, however many an image has."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms

from once_d2 import limits
from once_d2.errors import LimitError
from once_d2.structures.box_ops import cluster_boxes, rank_within_classes
from once_d2_cli.commands.demo import EXAMPLE_BOXES

from .photos import load_photo
from .runs import DEFAULT_MODEL, GUIDED_MODEL, load_detector

MISSES_COINS = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="The default model scores a few of the coins under its threshold."
)


def detect_tiled_coins(model):
    """Return the detections of 144 coins at the default threshold, and at 0."""
    detector, image = load_detector(model), np.block([[load_photo("coins")] * 3] * 2)
    detector.enroll("coin", [(image, EXAMPLE_BOXES)])
    return detector.detect(image), detector.detect(image, 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("model", [GUIDED_MODEL, pytest.param(DEFAULT_MODEL, marks=MISSES_COINS)])
def test_detect_144_objects_returns_all_at_default_and_zero_threshold(model):
    detections, ranking = detect_tiled_coins(model)
    assert len(detections) == 144
    assert ranking.scores.equal(detections.scores)  # The class has over 100 already, so 0 adds no lower score.


@pytest.mark.slow
def test_detect_with_default_model_is_not_capped_at_100():
    detections, ranking = detect_tiled_coins(DEFAULT_MODEL)
    assert 130 <= len(detections) == len(ranking) <= 144


@pytest.mark.slow
def test_detect_past_detection_limit_raises_limit_error(detector, monkeypatch):
    image = load_photo("coins")
    detector.enroll("coin", [(image, EXAMPLE_BOXES)])
    monkeypatch.setattr(limits, "DETECTIONS_PER_IMAGE", 23)
    with pytest.raises(LimitError, match="detections in an image is 24, and the limit is 23"):
        detector.detect(image)


@given(st.lists(st.integers(0, 4)))
def test_rank_within_classes_counts_earlier_equal_values(classes):
    expected = [classes[:index].count(label) for index, label in enumerate(classes)]
    assert rank_within_classes(torch.tensor(classes, dtype=torch.int64)).tolist() == expected


@given(st.integers(0, 2**16), st.sampled_from([0, 1, 40, 1200]), st.sampled_from([0.3, 0.5, 0.6]))
def test_cluster_boxes_random_boxes_matches_torchvision_nms(seed, box_count, iou_thresh):
    corners, sides = torch.rand(2, box_count, 2, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    boxes = torch.cat([300 * corners, 300 * corners + 5 + 60 * sides], 1)
    expected = nms(boxes, -torch.arange(box_count).double(), iou_thresh)
    assert cluster_boxes(boxes, iou_thresh).unique().tolist() == expected.tolist()
