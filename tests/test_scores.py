"""The weights of examples, and the default threshold."""

import pytest
import torch
from torchvision.ops import box_iou

from once_d2.codes import FeatureStatistics
from once_d2.codes.prototype import compute_object_mean, compute_object_statistics

from .photos import load_photo
from .runs import load_detector
from .scenes import make_crowd_scene

FEATURE_STATS = FeatureStatistics(backbone_name="test", feature="map", channels=64, stride=1)


def test_object_statistics_downweight_small_boxes_and_outliers():
    objects = torch.eye(64)[:2]
    small, large = compute_object_mean(
        compute_object_statistics(objects, torch.tensor([1.0, 81]), torch.ones(2), FEATURE_STATS)
    )[:2]
    assert large / small == pytest.approx(3)
    outlier, typical = compute_object_mean(
        compute_object_statistics(objects * torch.tensor([[5], [1]]), torch.ones(2), torch.ones(2), FEATURE_STATS)
    )[:2]
    assert outlier == pytest.approx(typical)


def test_detect_diverse_base_class_passes_default_threshold():
    detector = load_detector(base_classes=True)
    detections = detector.detect(load_photo("astronaut"))
    people = detections[detections.pred_classes == detector.class_names.index("person")].pred_boxes.tensor
    assert len(people) == 1
    assert box_iou(people, torch.tensor([[20, 15, 365, 512]])) > 0.8


@pytest.mark.slow
def test_detect_on_out_of_domain_images_returns_nothing(detector):
    image, boxes = make_crowd_scene(0)
    detector.enroll("ball", [(image, boxes[:5])])
    detector.enroll("cat", [(load_photo("chelsea"), [[0, 0, 400, 300]])])
    assert [len(detector.detect(load_photo(photo))) for photo in ("brick", "text", "rocket", "grass")] == [0] * 4
