"""The guided head's score calibration and upper bounds."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from once_d2.codes import FeatureStatistics
from once_d2.codes.prototype import Prototype, compute_object_mean, compute_object_statistics
from once_d2.data import read_labels
from once_d2.legacy.guided.calibration import compute_similarity_bounds, find_base_negatives
from once_d2.legacy.guided.scores import ScoreCalibration

from .photos import load_photo
from .runs import GUIDED_MODEL, load_detector
from .scenes import get_real_task_directory

FEATURE_STATS = FeatureStatistics(backbone_name="test", feature="map", channels=64, stride=1)
unit = st.floats(0, 1)


def compute_bounds(objects):
    statistics = compute_object_statistics(
        objects, torch.full((len(objects),), 9.0), torch.ones(len(objects)), FEATURE_STATS
    )
    return compute_similarity_bounds(statistics, Prototype().solve(statistics, FEATURE_STATS), FEATURE_STATS)


@given(st.integers(0, 1000), st.integers(10, 40), st.floats(0.2, 2))
def test_expected_similarity_estimates_query_similarity(seed, count, spread):
    common, noise = torch.randn(count + 201, 64, generator=torch.Generator().manual_seed(seed)).tensor_split([1])
    known, new = (common + spread * noise).tensor_split([count])
    expected, _ = compute_bounds(known)
    assert expected == pytest.approx(torch.cosine_similarity(new, known.mean(0)).mean().item(), abs=0.15)


@given(st.integers(0, 1000), st.integers(10, 40), st.floats(0.2, 1))
def test_min_similarity_separates_related_class_except_for_one_example(seed, count, spread):
    generator = torch.Generator().manual_seed(seed)
    class_mean, other = 8 * torch.eye(64)[:2]
    known, new = (class_mean + spread * torch.randn(count + 200, 64, generator=generator)).tensor_split([count])
    related = new - 0.5 * class_mean + other
    _, minimum = compute_bounds(known)
    instances, negatives = (torch.cosine_similarity(each, known.mean(0)) for each in (new, related))
    assert instances.quantile(0.15) > minimum > negatives.quantile(0.85)
    assert compute_bounds(known[:1])[1] < 0


@given(unit, unit, st.floats(0.5, 0.6))
@example(1.0, 0.0, 0.52)
def test_similarity_cap_keeps_rejected_box_below_threshold_and_above_clutter(score, similarity, threshold):
    calibration = ScoreCalibration.from_class_scores(torch.ones(1, 1, 1), torch.tensor([[0.6, 0.5]]))
    scores = torch.tensor([score, score - 0.01])
    capped, lower = calibration.cap_low_similarity_scores(scores, torch.tensor([similarity]), 0.48, threshold).tolist()
    assert min(score, 0.48) - 1e-6 <= capped <= score + 1e-6
    assert lower < capped
    assert capped < threshold or similarity > 0.475
    assert capped == pytest.approx(score) or similarity < 0.5


@given(unit, st.floats(0.05, 1), unit, unit, unit)
def test_score_is_within_upper_bound(best, similarity, proposal_score, iou, class_score):
    best, similarity, proposal_score, iou, class_score = torch.tensor(
        [best, similarity, proposal_score, iou, class_score]
    )[:, None]
    calibration = ScoreCalibration.from_class_scores(best[:, None, None], torch.tensor([[similarity, 0.5]]))
    assert (
        0
        <= calibration.compute_scores(proposal_score, iou, class_score)
        <= calibration.get_upper_bounds(proposal_score)
        <= calibration.get_upper_bounds()
        <= 1
    )


@pytest.mark.parametrize("photo", ["chelsea", "coffee"])
def test_detect_with_threshold_gives_same_boxes_with_fewer_refinements(photo, request):
    guided_detector, refined = load_detector(GUIDED_MODEL, base_classes=True), []
    hook = guided_detector.model.head.refiner.register_forward_hook(
        lambda _, inputs, __: refined.append(inputs[2].shape[1])
    )
    request.addfinalizer(hook.remove)
    everything, work = guided_detector.detect(load_photo(photo), 0.0), sum(refined)
    for threshold in (0.2, 0.4, 0.6):
        refined.clear()
        detections, expected = (
            guided_detector.detect(load_photo(photo), threshold),
            everything[everything.scores >= threshold],
        )
        assert len(detections)
        assert detections.pred_classes.equal(expected.pred_classes)
        assert sum(refined) < work
        torch.testing.assert_close(detections.scores, expected.scores, atol=1e-4, rtol=0)
        torch.testing.assert_close(detections.pred_boxes.tensor, expected.pred_boxes.tensor, atol=0.01, rtol=0)


def test_base_negatives_suppress_neighbors_but_exclude_same_class(guided_detector, monkeypatch):
    model, names = guided_detector.model, guided_detector.model.code_book.names
    guided_detector.enroll("pet", [(load_photo("chelsea"), [[0, 0, 400, 300]])])
    statistics, base_prototypes = guided_detector.get_class_records()["pet"].statistics, model.code_space.familiar
    neighbors = find_base_negatives(compute_object_mean(statistics).float(), model.code_space)
    chosen = [names[index] for index in torch.cdist(neighbors, base_prototypes).argmin(1)]
    assert len(chosen) == 5
    assert "dog" in chosen
    assert "cat" not in chosen

    def compute_responses():
        code = model.solver.solve_code("ridge", statistics)
        return (neighbors @ code[1:, :-1].T + code[1:, -1]).square().sum(0)

    with_negatives = compute_responses()
    monkeypatch.setattr(model.head, "base_negative_weight", 0.0)
    assert (with_negatives < compute_responses()).all()


@pytest.mark.slow
def test_similarity_cap_reduces_false_positives(guided_detector, monkeypatch):
    pets, wild = get_real_task_directory("voc"), get_real_task_directory("raccoon")
    guided_detector.enroll_dataset(
        read_labels(pets / "support_10shot_seed0.json").select_classes(["cat"]).filter_annotated()
    )
    cats, raccoons = (
        read_labels(pets / "test.json").select_classes(["cat"]).filter_annotated(),
        read_labels(wild / "test.json"),
    )

    def count_detected_images(dataset):
        return sum(bool(len(guided_detector.detect(record["file_name"]))) for record in dataset.records[:10])

    assert count_detected_images(cats) >= 8
    assert count_detected_images(raccoons) <= 1
    monkeypatch.setattr(guided_detector.model.head, "low_similarity_score_cap", 1.0)
    assert count_detected_images(raccoons) >= 5
