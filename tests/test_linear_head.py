"""The paper's backbone, targets, losses and decoding."""

import numpy as np
import pytest
import timm
import torch
from detectron2.modeling import build_backbone
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st

from once_d2 import model_zoo
from once_d2.codes import FeatureStatistics
from once_d2.data import Dataset
from once_d2.data.dataset import get_boxes_and_classes
from once_d2.evaluation import NamedClassEvaluator
from once_d2.modeling import LinearHead
from once_d2.modeling.backbone.resnet import ResNetEncoder
from once_d2.modeling.class_batch import limit_low_scores
from once_d2.modeling.heads.linear.code import SIZE_UNIT
from once_d2.modeling.heads.linear.targets import HEATMAP_LOSSES, Targets, compute_focal_loss, compute_l1_loss

FEATURE_STATS = FeatureStatistics(backbone_name="test", feature="map", channels=1, stride=4)


def build_head(channels, loss=compute_focal_loss, nms_thresh=1.0):
    keys = {"gaussian_spread": 1.0, "size_weight": 0.1, "score_thresh": 0.01, "detections_per_class": 100}
    return LinearHead(channels=channels, heatmap_loss=loss, nms_thresh=nms_thresh, **keys)


def make_instances(boxes, classes, size=(128, 128)):
    boxes = Boxes(torch.tensor(np.array(boxes)))
    return Instances(size, gt_boxes=boxes, gt_classes=torch.tensor(np.array(classes), dtype=torch.int64))


def make_ideal_outputs(instances, num_classes):
    """A head, features and codes whose outputs are the encoded targets themselves."""
    targets = Targets.encode([instances], num_classes, (32, 32), 4)
    geometry = torch.zeros(4, 32 * 32)
    geometry[:, targets.cells] = torch.cat([targets.sizes / SIZE_UNIT, targets.offsets], 1).T
    features = torch.cat([targets.heatmaps[0].logit(1e-6), geometry]).view(1, -1, 32, 32)
    rows = torch.eye(num_classes + 5)
    codes = torch.stack([rows[[label, num_classes, num_classes + 1]] for label in range(num_classes)])
    head = build_head(num_classes + 4).requires_grad_(False)
    head.offsets.load_state_dict({"weight": rows[-3:-1, :-1], "bias": torch.zeros(2)})
    return head, {"map": features}, codes


def test_detect_on_encoded_targets_exceeds_95_ap(tmp_path):
    dataset = Dataset.from_catalog("once_shapes_test")
    evaluator = NamedClassEvaluator(dataset, dataset.class_names, tmp_path)
    evaluator.reset()
    for index, record in enumerate(dataset.records):
        head, features, codes = make_ideal_outputs(
            make_instances(*get_boxes_and_classes(record)), len(dataset.class_names)
        )
        evaluator.process(
            [{"image_id": index}], [{"instances": head.detect(features, FEATURE_STATS, codes, (128, 128))}]
        )
    assert evaluator.evaluate()["bbox"]["AP"] > 95


def test_losses_on_ideal_outputs_are_zero():
    instances = make_instances([[3, 5, 70, 41], [60, 70, 127.5, 128]], [1, 0])
    head, features, codes = make_ideal_outputs(instances, 2)
    head.heatmap_loss = compute_l1_loss
    assert all(loss < 1e-2 for loss in head.losses(features, FEATURE_STATS, codes[None], [instances]).values())
    assert all(
        loss > 0.1
        for loss in head.losses(features, FEATURE_STATS, codes[None], [make_instances([[9, 9, 60, 52]], [1])]).values()
    )


def test_target_gaussian_has_centernet_sigma():
    heatmap = Targets.encode([make_instances([[0, 0, 160, 160]], [0])], 1, (40, 40), 4).heatmaps.view(40, 40)
    sigma = (2 * 10 + 1) / 6  # CenterNet gives a square of 40 cells a radius of 10.
    assert heatmap[20, 20] == 1
    assert heatmap[23, 16] == pytest.approx(np.exp(-25 / (2 * sigma**2)))


@given(st.integers(0, 1000))
def test_focal_loss_matches_formula(seed):
    rng = np.random.default_rng(seed)
    logits, heatmaps = rng.normal(0, 4, 50), np.where(rng.random(50) < 0.2, 1, rng.random(50))
    p = 1 / (1 + np.exp(-logits))
    terms = np.where(heatmaps == 1, (1 - p) ** 2 * np.log(p), (1 - heatmaps) ** 4 * p**2 * np.log(1 - p))
    assert compute_focal_loss(torch.tensor(logits), torch.tensor(heatmaps)).item() == pytest.approx(-terms.sum())


@pytest.mark.parametrize("loss", HEATMAP_LOSSES)
@pytest.mark.parametrize("boxes", [[], [[0, 0, 0.1, 0.1]], [[127, 127, 128, 128], [0, 0, 128, 128]]])
def test_losses_with_no_tiny_or_edge_boxes_have_finite_gradients(loss, boxes):
    head, codes = build_head(4, HEATMAP_LOSSES[loss]), torch.randn(1, 2, 3, 5, requires_grad=True)
    losses = head.losses(
        {"map": 100 * torch.randn(1, 4, 32, 32)}, FEATURE_STATS, codes, [make_instances(boxes, [0] * len(boxes))]
    )
    sum(losses.values()).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (codes, *head.parameters()))


@given(st.integers(0, 1000), st.integers(1, 7), st.integers(1, 7), st.integers(1, 60))
def test_detect_returns_local_maxima_by_descending_score(seed, height, width, limit):
    logits = np.random.default_rng(seed).integers(-6, 3, (height, width)).astype(np.float32)
    codes = torch.tensor([[[1.0, 0], [0, 0.1], [0, 0.1]]])
    detections = build_head(1).detect(
        {"map": torch.tensor(logits)[None, None]}, FEATURE_STATS, codes, (4 * height, 4 * width)
    )
    padded = np.pad(logits, 1, constant_values=-np.inf)
    peaks = {(x, y) for y, x in np.ndindex(height, width) if -5 < logits[y, x] == padded[y : y + 3, x : x + 3].max()}
    location_indices = [tuple(center) for center in (detections.pred_boxes.get_centers() // 4).long().tolist()]
    assert set(location_indices) == peaks
    location_indices = location_indices[: len(limit_low_scores(detections, limit, 2.0))]
    assert [logits[y, x] for x, y in location_indices] == sorted((logits[y, x] for x, y in peaks), reverse=True)[:limit]


def test_nms_merges_peaks_only_within_class():
    features = {"map": torch.full((1, 1, 16, 16), -9.0)}
    features["map"][0, 0, 8, [7, 9]] = torch.tensor([1.0, 2.0])
    codes = torch.tensor([[1.0, 0], [0, 1], [0, 1]]).expand(2, -1, -1)
    plain, merged = (build_head(1, nms_thresh=t).detect(features, FEATURE_STATS, codes, (64, 64)) for t in (1.0, 0.5))
    assert len(plain) == 4
    assert merged.pred_classes.tolist() == [0, 1]
    assert merged.scores.equal(plain.scores[:2])


@pytest.mark.parametrize("count", [0, 1, 19, 21])
def test_detect_with_more_classes_is_bitwise_unchanged(count):
    torch.manual_seed(count)
    head, features, codes = (
        build_head(256, nms_thresh=0.5),
        {"map": torch.randn(1, 256, 24, 32)},
        torch.randn(45, 3, 257) / 16,
    )
    torch.nn.init.normal_(head.offsets.weight)
    few, many = (head.detect(features, FEATURE_STATS, selected, (96, 128)) for selected in (codes[:count], codes))
    many = many[many.pred_classes < count]
    assert len(few) >= count
    assert few.scores.equal(many.scores)
    assert few.pred_boxes.tensor.equal(many.pred_boxes.tensor)


@pytest.mark.parametrize("depth", [18, 50, 101])
def test_resnet_deconv_gives_256_channels_at_stride_4(depth):
    cfg = model_zoo.get_config("once_stage2")  # It names weights, so ImageNet's are not fetched.
    cfg.MODEL.RESNET_DECONV.NAME = f"resnet{depth}.a1_in1k"
    backbone = build_backbone(cfg)
    assert backbone(torch.zeros(2, 3, 64, 96))["deconv"].shape == (2, 256, 16, 24)
    assert backbone.output_shape()["deconv"].stride == 4


@pytest.mark.parametrize("frozen", [False, True])
def test_resnet_encoder_starts_from_imagenet_weights(frozen):
    cfg = model_zoo.get_config("quick/once_stage1")
    cfg.merge_from_list(["MODEL.RESNET_DECONV.FREEZE_ENCODER", frozen, "MODEL.ONCE.PRECISION", "fp32"])
    encoder, images = ResNetEncoder(cfg).eval(), torch.randn(2, 3, 64, 64)
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().forward_features(images)
    torch.testing.assert_close(encoder(images), expected, atol=1e-3, rtol=1e-3)
    assert any(key.startswith("trunk.") for key in encoder.state_dict()) != frozen
