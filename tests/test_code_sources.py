"""One contract for every registered code source, then what is particular to ridge."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from once_d2.codes import CODE_SOURCE_REGISTRY, CodeSource, FeatureStatistics, SupportSample
from once_d2.codes.class_store import get_codes
from once_d2.codes.context import CONTEXT, compute_example_context
from once_d2.codes.prototype import compute_mean_statistics
from once_d2.codes.ridge import Ridge
from once_d2.codes.space import pool_boxes

from .photos import load_photo
from .runs import load_detector
from .scenes import make_crowd_scene, make_examples, make_keypoint_sample, make_scene

FITTED = [(model, source) for model in ("once_dinov2_s", "linear_r50_base60") for source in ("ridge", "sgd")]
OTHERS = [("once_dinov2_s", "prototype"), ("linear_r50_base60", "prototype"), ("once_r18_base60", "generator")]
CASES = [*FITTED, *OTHERS, ("once_r18_base60", "ridge")]


def get_code_bytes(detector, name):
    return get_codes(detector.get_snapshot().classes)[name].cpu().numpy().tobytes()


def test_contract_cases_cover_every_registered_source():
    # Learned codes take no examples, and reweighting is a baseline that differs from the generator only in `solve`.
    covered = {type(load_detector(model).model.solver.get_source(source)).__name__ for model, source in CASES}
    assert {name for name, _ in CODE_SOURCE_REGISTRY} - {"Learned", "Reweighting"} == covered


@pytest.mark.parametrize(("model", "source"), CASES)
class TestContract:
    @pytest.fixture
    def detector(self, model):
        return load_detector(model)

    @pytest.mark.slow
    def test_detect_in_new_image_localizes_instances(self, detector, model, source):
        detector.enroll("ball", make_examples("ball"), source=source)
        image, boxes = make_scene(5)
        best = detector.detect(image, threshold=0.0).pred_boxes.tensor[:2]
        min_iou = 0.45 if model == "once_r18_base60" else 0.6  # Its two sources reach 0.50 and 0.54.
        assert box_iou(torch.tensor(boxes["ball"]), best).amax(1).min().item() > min_iou

    @pytest.mark.slow
    def test_code_with_other_classes_and_seeds_is_unchanged(self, detector, source):
        torch.manual_seed(1)
        detector.enroll("first", make_examples("ball"), source=source)
        detector.enroll("other", make_examples("cone"), source=source)
        torch.manual_seed(2)
        detector.enroll("again", make_examples("ball"), source=source)
        assert (
            get_code_bytes(detector, "first") == get_code_bytes(detector, "again") != get_code_bytes(detector, "other")
        )

    @pytest.mark.slow
    def test_enroll_after_reload_equals_enrolling_together(self, detector, source, tmp_path):
        detector.enroll("later", make_examples("crate", [0]), source=source)
        one_image = get_code_bytes(detector, "later")
        detector.save_classes(tmp_path / "classes")
        detector.remove("later")
        detector.load_classes(tmp_path / "classes")
        assert get_code_bytes(detector, "later") == one_image
        detector.enroll("later", make_examples("crate", [1, 2]))
        detector.enroll("together", make_examples("crate", [0, 1, 2]), source=source)
        assert get_code_bytes(detector, "later") == get_code_bytes(detector, "together") != one_image
        assert detector.get_class_records()["later"].examples == 6

    @pytest.mark.slow
    def test_class_file_with_300_examples_has_bounded_size(self, detector, source, tmp_path):
        detector.enroll(
            "ball", [(image, boxes * 50) for image, boxes in make_examples("ball", range(3))], source=source
        )
        detector.save_classes(tmp_path / "classes")
        assert (tmp_path / "classes").stat().st_size < 64_000 + 32_500 * len(detector.list_examples("ball"))
        assert len(detector.list_examples("ball")) == 64 * detector.model.head.uses_exemplars

    @pytest.mark.parametrize("box", [[0, 0, 320, 240], [100, 100, 101, 101], [-50, 10, 400, 11]])
    @pytest.mark.parametrize("image", [make_scene(0)[0], np.zeros((240, 320, 3), np.uint8)], ids=["scene", "blank"])
    @pytest.mark.slow
    def test_enroll_extreme_example_gives_finite_results(self, detector, source, box, image):
        detector.enroll("odd", [(image, [box])], source=source)
        heatmap, detections = detector.heatmap("odd", image), detector.detect(image, threshold=0.0)
        assert get_codes(detector.get_snapshot().classes)["odd"].isfinite().all()
        assert 0 <= heatmap.min() <= heatmap.max() <= 1
        assert len(detections) > 0
        assert detections.pred_boxes.tensor.isfinite().all()
        assert ((detections.scores >= 0) & (detections.scores <= 1)).all()


@pytest.mark.parametrize(("model", "source"), FITTED)
@pytest.mark.slow
def test_detect_with_3_of_20_objects_annotated_returns_all(model, source):
    detector, (image, boxes) = load_detector(model), make_crowd_scene(0)
    if model == "linear_r50_base60":  # It needs objects of three cells.
        image, boxes = image.repeat(2, 0).repeat(2, 1), (2 * np.array(boxes)).tolist()
    detector.enroll("ball", [(image, boxes[:3])], source=source)
    detections = detector.detect(image).pred_boxes.tensor
    assert (box_iou(torch.tensor(boxes), detections).amax(1) > 0.5).all()
    assert len(detections) <= 22


@pytest.mark.parametrize(("model", "source"), FITTED)
@pytest.mark.slow
def test_enroll_unlabeled_images_changes_only_that_class(model, source, tmp_path):
    detector = load_detector(model)
    Image.fromarray(load_photo("coffee")).save(tmp_path / "coffee.jpg")
    for name in ("other", "plain", "later"):
        detector.enroll(name, make_examples("ball", [0]), source=source)
    detector.enroll("at once", make_examples("ball", [0]), source=source, unlabelled=tmp_path)
    detector.enroll("later", [], unlabelled=[tmp_path / "coffee.jpg"])
    plain, informed = (detector.get_class_records()[name] for name in ("plain", "later"))
    assert informed.examples == 2
    if detector.model.head.uses_exemplars:
        assert informed.exemplars.tensors.context_counts.sum() > plain.exemplars.tensors.context_counts.sum()
    else:
        assert informed.statistics["context_count"] > plain.statistics["context_count"]
    assert get_code_bytes(detector, "later") == get_code_bytes(detector, "at once") != get_code_bytes(detector, "plain")
    assert get_code_bytes(detector, "other") == get_code_bytes(detector, "plain")


def test_registry_with_custom_source_supports_boxes_and_keypoints(detector, monkeypatch):
    monkeypatch.setattr(CODE_SOURCE_REGISTRY, "_obj_map", dict(CODE_SOURCE_REGISTRY))

    @CODE_SOURCE_REGISTRY.register()
    class Latest(CodeSource):
        def observe(self, sample, space):
            return {"object": pool_boxes(sample.cells, sample.boxes)[-1]}

        def merge(self, earlier, later):
            return later

        def solve(self, statistics, space):
            offset = statistics["object"] - space.mean
            weights = offset / offset.dot(offset)
            return torch.cat([weights, -weights.dot(space.mean)[None]])[None]

    detector.enroll("ball", make_examples("ball"), source="latest")
    assert len(detector.detect(make_scene(1)[0], threshold=0.0)) >= 2
    image, box, points = make_keypoint_sample(0)
    detector.enroll_landmarks("robot", [(image, box, points)], source="latest")
    assert np.abs(detector.locate_landmarks("robot", image, [box])[0, :, :2].numpy() - points[:, :2]).max() < 20


def sample_cells(generator, count, channels=12):
    mixing, shift = torch.randn(channels, channels, generator=generator), torch.randn(channels, generator=generator)
    return torch.randn(count, channels, generator=generator) @ mixing / 10 + shift / 10


def estimate_context(cells):
    return CONTEXT.estimate(cells, torch.ones(len(cells)))


@given(st.integers(0, 1000), st.integers(2, 60), st.integers(2, 60))
def test_merge_contexts_matches_covariance_of_all_cells(seed, first_count, second_count):
    generator = torch.Generator().manual_seed(seed)
    first, second = sample_cells(generator, first_count), sample_cells(generator, second_count)
    merged, cells = (
        CONTEXT.read(CONTEXT.merge(estimate_context(first), estimate_context(second))),
        torch.cat([first, second]),
    )
    torch.testing.assert_close(merged.mean, cells.mean(0))
    factor = merged.factor.float()
    torch.testing.assert_close(factor.T @ factor, cells.T.cov(correction=0), atol=1e-3, rtol=1e-2)


@given(st.integers(0, 1000), st.floats(0.05, 10))
def test_ridge_solve_matches_direct_weighted_solve(seed, penalty):
    generator = torch.Generator().manual_seed(seed)
    background, context, objects = (sample_cells(generator, count) for count in (300, 200, 4))
    space = FeatureStatistics(backbone_name="test", feature="map", channels=12, stride=1)
    space.fit([background])
    statistics = compute_mean_statistics(objects) | estimate_context(context)
    code = Ridge(penalties=[penalty], context_weight=0.4).solve(statistics, space)[1].double().numpy()

    cells = torch.cat([background, context]).double().numpy()
    domain_shift = (context.mean(0) - background.mean(0)).square().sum() / background.var(0, correction=0).sum()
    fraction = 0.2 * min(domain_shift.item(), 1)  # 200 cells earn half of 0.4.
    weights = np.r_[np.full(300, (1 - fraction) / 300), np.full(200, fraction / 200)]
    mean, covariance = weights @ cells, np.cov(cells.T, aweights=weights, ddof=0)
    offset = objects.mean(0).numpy() - mean
    direction = np.linalg.solve(
        covariance + penalty * background.var(0, correction=0).mean().item() * np.eye(12), offset
    )
    expected = direction / (direction @ offset) * (1 + 0.7 / 4**0.5)
    np.testing.assert_allclose(code, np.r_[expected, -expected @ mean], atol=1e-3 * np.abs(expected).max())


def test_example_context_with_unannotated_instances_excludes_them():
    space = FeatureStatistics(backbone_name="test", feature="map", channels=2, stride=1)
    cells = torch.tensor([1.0, 0.0]).repeat(4, 4, 1)
    cells[0] = torch.tensor([0.0, 1.0])
    sample = SupportSample(torch.empty(0), lambda: cells, torch.tensor([[0.0, 0, 1, 1]]))
    context = CONTEXT.read(compute_example_context(sample, space))
    assert context.count == 12
    assert context.mean.tolist() == [1, 0]
