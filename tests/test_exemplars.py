"""A class's stored examples: listing, removal, the bound on their number, and the solves that use them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

from once_d2.codes import Example, FeatureStatistics
from once_d2.codes.class_file import read_class_file
from once_d2.codes.descriptors import Appearance, cluster_cells
from once_d2.codes.ridge import Ridge
from once_d2.errors import ClassFileError, LabelError
from once_d2.modeling.heads.exemplar.matching import ContextWhitening, compute_chroma_gaps

from .runs import run_once
from .scenes import make_crowd_scene, make_examples, make_scene

COLORS = ("red", "green", "blue")


def draw_discs(seed, background="lightgray"):
    """Four discs of each color, and their boxes by color."""
    rng = np.random.default_rng(seed)
    image, boxes = Image.new("RGB", (480, 360), background), {color: [] for color in COLORS}
    for corner, color in zip(rng.permutation(120 * np.argwhere(np.ones((4, 3)))), COLORS * 4, strict=True):
        corner = corner + rng.integers(5, 55, 2)
        boxes[color].append([*corner.tolist(), *(corner + rng.integers(48, 60)).tolist()])
        ImageDraw.Draw(image).ellipse(boxes[color][-1], color)
    return image, boxes


def compute_best_ious(boxes, detections):
    return box_iou(torch.tensor(boxes), torch.cat([detections.pred_boxes.tensor, torch.zeros(1, 4)])).amax(1)


@pytest.mark.parametrize("background", ["lightgray", "wheat"])
@pytest.mark.slow
def test_detect_discs_differing_only_in_color_separates_classes(detector, background):
    (support, support_boxes), (image, boxes) = draw_discs(0, background), draw_discs(1, background)
    for color in COLORS:
        detector.enroll(color, [(support, support_boxes[color][:3])])
    detections = detector.detect(image)
    for label, color in enumerate(COLORS):
        assert (detections.pred_classes == label).sum() == 4
        assert compute_best_ious(boxes[color], detections[detections.pred_classes == label]).min() > 0.8


@pytest.mark.parametrize("index", range(6))
@pytest.mark.slow
def test_remove_example_equals_never_enrolling_it(detector, index):
    (image, boxes), (other, other_boxes) = make_scene(0), make_scene(1)
    positives = [(image, boxes["ball"][0]), (image, boxes["cone"][0]), (other, other_boxes["ball"][0])]
    negatives = [(other, box) for box in other_boxes["crate"]]
    grouped = [(image, [positives[0][1], positives[1][1]]), (other, [positives[2][1]])]
    detector.enroll("removed", grouped, negatives=[(other, other_boxes["crate"])], unlabelled=[image])
    detector.remove_example("removed", index)

    entries = [("examples", [(pixels, [box])]) for pixels, box in positives]
    entries += [("negatives", [(pixels, [box])]) for pixels, box in negatives] + [("unlabelled", [image])]
    for keyword, value in entries[:index] + entries[index + 1 :]:
        detector.enroll("never", **{keyword: value})
    records = detector.get_class_records()
    assert records["removed"] == records["never"]
    detections = detector.detect(make_scene(5)[0], 0.0)
    removed, never = (detections[detections.pred_classes == label] for label in (0, 1))
    assert len(removed) >= 2
    assert removed.scores.equal(never.scores)
    assert removed.pred_boxes.tensor.equal(never.pred_boxes.tensor)


def test_remove_example_with_invalid_index_changes_nothing(detector):
    image, boxes = make_scene(0)
    detector.enroll("ball", [(image, boxes["ball"][:1])], negatives=[(image, boxes["cone"][:1])])
    before = detector.list_examples("ball")
    for name, index, cause in [
        ("ball", 0, "no positive example"),
        *(("ball", index, "no index") for index in (2, -1, True, 0.5, "1", None)),
        ("other", 0, "no class"),
    ]:
        with pytest.raises(LabelError, match=cause):
            detector.remove_example(name, index)
    assert detector.list_examples("ball") == before


def test_classes_command_lists_and_removes_examples(in_tmp_directory, capsys):
    image, boxes = make_scene(0)
    Image.fromarray(image).save("à 1.png")
    texts = [",".join(map(str, box)) for box in (*boxes["ball"], *boxes["cone"])]
    enroll_arguments = ["enroll", "--name", "ball", "--example", "à 1.png"]
    assert run_once(*enroll_arguments, *texts[:3], "--negative", "à 1.png", texts[3]) == 0
    capsys.readouterr()
    assert run_once("classes", "--examples", "ball") == 0
    rows = [line.split()[2:] for line in capsys.readouterr().out.splitlines() if line.startswith("à 1.png")]
    assert rows == [[str(index), "positive" if index < 3 else "negative", text] for index, text in enumerate(texts)]

    before = Path("classes.safetensors").read_bytes()
    for arguments in (
        ["ball"],
        ["ball", "x"],
        ["ball", 4],
        ["ball", 0, 1, 2],
        ["bal", 0],
        ["ball", 0, "--examples", "x"],
    ):
        assert run_once("classes", "--remove-example", *arguments) == 1
        assert Path("classes.safetensors").read_bytes() == before
    assert run_once("classes", "--remove-example", "ball", 2, "--remove-example", "ball", 3) == 0
    assert run_once(*enroll_arguments, *texts[:2], "--classes", "clean") == 0
    assert Path("classes.safetensors").read_bytes() == Path("clean").read_bytes()
    expected = tuple(Example("positive", "à 1.png", tuple(box), (240, 320)) for box in boxes["ball"])
    assert read_class_file("clean")[0]["ball"].stored_examples == expected


@pytest.mark.slow
def test_enroll_past_max_stored_examples_bounds_file_size(detector, tmp_path):
    (image, boxes), (other, other_boxes), sizes = make_crowd_scene(0), make_scene(0), []
    for _ in range(2):
        detector.enroll("ball", [(image, boxes * 4)], negatives=[(other, other_boxes["cone"] * 35)])
        detector.save_classes(tmp_path / "classes")
        sizes.append((tmp_path / "classes").stat().st_size)
    positives = [example.box for example in detector.list_examples("ball") if example.kind == "positive"]
    assert positives == [tuple(box) for box in (boxes * 4)[-64:]]
    assert detector.get_class_records()["ball"].examples == 160
    assert sizes[1] < 1.01 * sizes[0] < 4.5e6
    image, boxes = make_crowd_scene(1)
    assert compute_best_ious(boxes, detector.detect(image)).min() > 0.8


def test_enroll_under_guided_head_keeps_storing_examples(detector, guided_detector, tmp_path):
    detector.enroll("ball", make_examples("ball", [0]))
    detector.save_classes(tmp_path / "classes")
    guided_detector.load_classes(tmp_path / "classes")
    guided_detector.enroll("ball", negatives=make_examples("cone", [1]), unlabelled=[make_scene(2)[0]])
    guided_detector.enroll("ball", make_examples("ball", [1]))
    kinds = [example.kind for example in guided_detector.list_examples("ball")]
    assert kinds == ["positive"] * 2 + ["negative"] * 2 + ["unlabelled"] + ["positive"] * 2
    image, boxes = make_scene(5)
    assert compute_best_ious(boxes["ball"], guided_detector.detect(image)).min() > 0.8


def test_load_classes_from_other_backbone_outputs_raises(detector, tmp_path, monkeypatch):
    detector.enroll("ball", make_examples("ball", [0]))
    detector.save_classes(tmp_path / "classes")
    detector.remove("ball")
    monkeypatch.setattr(detector.model.head, "levels", ("block4", "block8", "block11"))
    with pytest.raises(ClassFileError, match="classes.*block5"):
        detector.load_classes(tmp_path / "classes")


@pytest.mark.parametrize("margin", [0, 6])
def test_enroll_tight_crops_detects_in_full_image(detector, margin):
    for name in ("ball", "cone"):
        crops = [
            image[max(y0 - margin, 0) : y1 + margin, max(x0 - margin, 0) : x1 + margin]
            for image, boxes in make_examples(name)
            for x0, y0, x1, y1 in boxes
        ]
        detector.enroll(name, [(c, [[margin, margin, c.shape[1] - margin, c.shape[0] - margin]]) for c in crops])
    image, boxes = make_scene(5)
    detections = detector.detect(image)
    assert len(detections) == 4
    for label, name in enumerate(detector.class_names):
        assert compute_best_ious(boxes[name], detections[detections.pred_classes == label]).min() > 0.7


@pytest.mark.slow
def test_enroll_close_ups_detects_small_instances(detector):
    close_ups = [
        Image.fromarray(image).resize((640, 640), box=(max(x0 - 8, 0), max(y0 - 8, 0), x1, y1))
        for image, boxes in make_examples("ball")
        for x0, y0, x1, y1 in boxes
    ]
    detector.enroll("ball", [(image, [[75, 75, 640, 640]]) for image in close_ups])
    image, boxes = make_crowd_scene(0)
    assert (compute_best_ious(boxes, detector.detect(image)) > 0.5).sum() >= 18


@pytest.mark.slow
def test_detect_in_panorama_returns_objects(detector):
    detector.enroll("cone", make_examples("cone", range(3)))
    scenes = [make_scene(seed) for seed in range(10, 34)]
    boxes = [
        [x0 + 320 * i, y0, x1 + 320 * i, y1]
        for i, (_, selected) in enumerate(scenes)
        for x0, y0, x1, y1 in selected["cone"]
    ]
    detections = detector.detect(np.concatenate([image for image, _ in scenes], 1))
    assert (compute_best_ious(boxes, detections) > 0.7).sum() >= 46
    assert len(detections) <= 50


def test_joint_scoring_lowers_false_positives_and_leaves_detect_unchanged(detector):
    (support, support_boxes), (image, boxes) = draw_discs(0), draw_discs(1)
    for color in COLORS:
        detector.enroll(color, [(support, support_boxes[color][:1])])
    before = detector.detect(image, 0.0)
    (joint,) = detector.detect_each([image], 0.0, joint=True)

    def sum_wrong_scores(detections):
        is_right = [
            compute_best_ious(boxes[COLORS[d.pred_classes]], d).max() > 0.5
            for d in map(detections.__getitem__, range(len(detections)))
        ]
        return detections.scores[~torch.tensor(is_right)].sum()

    assert sum_wrong_scores(joint) < 0.5 * sum_wrong_scores(before)
    assert detector.detect(image, 0.0).scores.equal(before.scores)
    objects = detector.detect_objects(image)
    assert sorted(objects.pred_classes.tolist()) == [0] * 4 + [1] * 4 + [2] * 4


@given(st.integers(0, 1000), st.floats(0.5, 1.5))
def test_chroma_gap_is_positive_only_for_a_color_that_uniform_positives_lack(seed, brightness):
    def compute_gap(box, examples, labels):
        boxes, stored = (
            Appearance(None, torch.stack(colors)[None, :, None].expand(1, -1, 10, 3), None, None)
            for colors in ([box], examples)
        )
        return compute_chroma_gaps(boxes, stored, torch.tensor([labels])).item()

    own, other = 0.1 * torch.rand(2, 3, generator=torch.Generator().manual_seed(seed)) + 0.8 * torch.eye(3)[:2]
    assert compute_gap(other, [own, own, other], [1, 1, 0]) > 0.5
    assert compute_gap(own + brightness - 1, [own, own], [1, 1]) == pytest.approx(0, abs=1e-5)
    assert compute_gap(other, [own, other], [1, 1]) == 0
    assert compute_gap(other, [own, other], [1, 0]) == compute_gap(other, [own, other], [0, -1]) == 0
    assert compute_gap(other, [own, other], [1, -1]) > 0.5


@given(st.integers(0, 1000), st.integers(1, 12))
def test_context_whitening_inverts_second_moment(seed, rank):
    rows, offset, first, second = torch.randn(1, 1, rank + 9, 8, generator=torch.Generator().manual_seed(seed)).split(
        [rank, 1, 4, 4], 2
    )
    context = ContextWhitening.solve(offset, rows)
    expected = (first - offset) @ torch.linalg.inv(torch.eye(8) + rows.mT @ rows) @ (second - offset).mT
    torch.testing.assert_close(context.whiten(first) @ context.whiten(second).mT, expected, atol=1e-3, rtol=0)
    weights, biases = context.make_filters(context.whiten(second))
    torch.testing.assert_close(first @ weights.mT + biases[:, :, None], expected, atol=1e-3, rtol=0)


@given(st.integers(0, 1000), st.integers(1, 40))
def test_cluster_cells_preserves_mean_and_ignores_padding(seed, count):
    generator = torch.Generator().manual_seed(seed)
    cells, weights = torch.randn(1, count + 5, 2, 4, generator=generator), torch.rand(1, count + 5, generator=generator)
    weights[:, count:] = 0
    centroids, assignments = cluster_cells(cells, weights, 8)
    torch.testing.assert_close(
        assignments.sum(1) @ centroids[0].flatten(1), weights @ cells[0].flatten(1), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(cluster_cells(cells[:, :count], weights[:, :count], 8)[0], centroids, atol=1e-2, rtol=0)


@given(st.integers(0, 1000))
def test_ridge_solve_batched_equals_per_class(seed):
    generator, feature_stats = (
        torch.Generator().manual_seed(seed),
        FeatureStatistics(backbone_name="", feature="", channels=16, stride=1),
    )
    shapes = {"object_sum": (16,), "object_weight": (), "object_count": (), "context_count": ()}
    shapes |= {"context_mean": (16,), "context_factor": (5, 16)}
    statistics = {key: 0.1 + torch.rand(3, *shape, generator=generator) for key, shape in shapes.items()}
    ridge = Ridge(penalties=[3.0, 0.3], context_weight=0.5)
    expected = [
        ridge.solve({key: value[index] for key, value in statistics.items()}, feature_stats) for index in range(3)
    ]
    torch.testing.assert_close(ridge.solve(statistics, feature_stats), torch.stack(expected))
