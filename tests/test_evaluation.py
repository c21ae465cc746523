import json

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from once_d2.data import read_labels
from once_d2.errors import LabelError
from once_d2.evaluation import EvaluationResult, NamedClassEvaluator, find_seen_classes
from once_d2.evaluation.keypoints import KeypointEvaluator
from once_d2.evaluation.metrics import METRICS

from .scenes import SHAPES, edit_json, make_scene


def evaluate_predictions(labels, model_classes, predictions, novel=(), dataset=None):
    """`predictions` has, for each image, a list of (name, box, score)."""
    evaluator = NamedClassEvaluator(dataset or read_labels(labels), model_classes, labels.parent / "out")
    evaluator.reset()
    for index, rows in enumerate(predictions):
        instances = Instances(
            (240, 320),
            pred_boxes=Boxes(torch.tensor([box for _, box, _ in rows])),
            scores=torch.tensor([score for *_, score in rows]),
            pred_classes=torch.tensor([model_classes.index(name) for name, *_ in rows], dtype=torch.int64),
        )
        evaluator.process([{"image_id": index}], [{"instances": instances}])
    return evaluator.evaluate()["bbox"] | evaluator.result.flatten(novel)


def make_perfect_predictions(names):
    return [[(name, box, 0.9) for name in names for box in make_scene(seed)[1][name]] for seed in (0, 1)]


@pytest.mark.parametrize("model_classes", [["cone", "unknown", "ball", "crate"], ["crate", "ball"], ["cone"]])
def test_evaluator_perfect_predictions_score_100_for_any_class_order(labels, model_classes):
    common_classes = [name for name in model_classes if name in SHAPES]
    predictions = make_perfect_predictions(common_classes)
    predictions[0] += [("unknown", [1, 1, 50, 50], 1.0)] * ("unknown" in model_classes)
    results = evaluate_predictions(labels, model_classes, predictions)
    assert [results[key] for key in ("AP", "AR", *(f"AP-{name}" for name in common_classes))] == pytest.approx(
        [100] * (2 + len(common_classes))
    )


def test_evaluator_reports_ap_per_class(labels):
    results = evaluate_predictions(labels, ["cone", "crate", "ball"], make_perfect_predictions(["crate"]))
    assert [results[f"AP-{name}"] for name in SHAPES] == pytest.approx([0, 100, 0])


def test_evaluator_no_detections_score_zero(labels):
    results = evaluate_predictions(labels, ["ball"], [[], []])
    absent_sizes = ("APs", "APl", "ARs", "ARl")  # Every ball is of medium size.
    assert all(np.isnan(value) if key.endswith(absent_sizes) else value == 0 for key, value in results.items())
    assert {"AP", "AP50", "AP75", "AR", "AP-ball"} <= results.keys()


def test_evaluator_changed_labels_are_not_cached(labels):
    assert evaluate_predictions(labels, ["ball"], make_perfect_predictions(["ball"]))["AP"] == pytest.approx(100)
    edit_json(labels, lambda coco: [a.update(bbox=[0, 0, 3, 3]) for a in coco["annotations"]])
    assert evaluate_predictions(labels, ["ball"], make_perfect_predictions(["ball"]))["AP"] == 0


def test_evaluator_no_common_class_raises(labels):
    with pytest.raises(LabelError, match="no box of any class"):
        evaluate_predictions(labels, ["unknown"], [])


@pytest.mark.parametrize("seed", range(3))
def test_evaluator_metrics_equal_pycocotools(labels, seed):
    def randomize_annotations(coco):
        for annotation in coco["annotations"]:
            annotation |= {"area": float(rng.choice([500, 5000, 50000])), "iscrowd": int(annotation["id"] == seed)}

    rng = np.random.default_rng(seed)
    edit_json(labels, randomize_annotations)
    predictions = [
        [(name, (box + rng.normal(0, 4, 4)).tolist(), rng.integers(1, 5) / 4) for name, box, _ in rows * 2]
        for rows in make_perfect_predictions(SHAPES)
    ]
    actual = evaluate_predictions(labels, list(SHAPES), predictions, novel=["crate", "cone"])

    ground_truth = COCO()
    ground_truth.dataset = json.loads(labels.read_text())
    for annotation in ground_truth.dataset["annotations"]:
        annotation["id"] += 1
    ground_truth.createIndex()
    ids = {category["name"]: category["id"] for category in ground_truth.dataset["categories"]}
    results = [
        {"image_id": index, "category_id": ids[name], "bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}
        for index, rows in enumerate(predictions)
        for name, (x0, y0, x1, y1), score in rows
    ]
    assert 10 < actual["AP"] < 90
    for prefix, names in {"": SHAPES, "novel/": ["crate", "cone"], "base/": ["ball"]}.items():
        stock = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        stock.params.catIds = [ids[name] for name in names]
        stock.evaluate()
        stock.accumulate()
        stock.summarize()
        expected = np.delete(np.where(stock.stats < 0, np.nan, 100 * stock.stats), [6, 7])
        np.testing.assert_allclose([actual[prefix + metric] for metric in METRICS], expected, rtol=1e-12)
        np.testing.assert_allclose(
            [actual[prefix + "AP_COCO"], actual[prefix + "AR_COCO"]], expected[[0, 6]], rtol=1e-12
        )


def replace_boxes(labels, boxes):
    """Make the XYWH `boxes` the only annotations: balls in the first image."""

    def replace_annotations(coco):
        (category_id,) = (category["id"] for category in coco["categories"] if category["name"] == "ball")
        common_keys = {"image_id": coco["images"][0]["id"], "category_id": category_id}
        coco["annotations"] = [common_keys | {"id": index, "bbox": box} for index, box in enumerate(boxes)]

    return edit_json(labels, replace_annotations)


def make_grid(count):
    return [[20 * (index % 15), 20 * (index // 15), 16, 16] for index in range(count)]


@pytest.mark.parametrize(("box", "standard_ap"), [([280, 10, 320, 50], 30), ([280, 10, 345, 50], 100)])
def test_evaluator_gt_box_outside_image_is_clipped(labels, box, standard_ap):
    results = evaluate_predictions(replace_boxes(labels, [[280, 10, 65, 40]]), ["ball"], [[("ball", box, 0.9)], []])
    assert (results["AP"], results["AP_COCO"]) == pytest.approx((100, standard_ap))


def test_evaluator_counts_more_than_100_detections(labels):
    boxes = make_grid(150)
    predictions = [[("ball", [x, y, x + width, y + height], 0.9) for x, y, width, height in boxes], []]
    results = evaluate_predictions(replace_boxes(labels, boxes), ["ball"], predictions)
    assert [results[key] for key in ("AP", "AR", "AP_COCO")] == pytest.approx([100, 100, 66.3], abs=0.05)


def test_keypoint_evaluator_counts_more_than_20_instances(labels):
    edit_json(labels, lambda coco: [category.update(keypoints=["a"]) for category in coco["categories"]])
    replace_boxes(labels, make_grid(30))
    edit_json(labels, lambda coco: [each.update(keypoints=[*each["bbox"][:2], 2]) for each in coco["annotations"]])
    evaluator = KeypointEvaluator(read_labels(labels), "ball")
    keypoints = [torch.cat([boxes[:, :2], torch.ones(len(boxes), 1)], 1)[:, None] for boxes in evaluator.gt_boxes]
    assert evaluator.evaluate_in_gt_boxes(keypoints)["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("flags", "box", "expected_ap"),
    [
        ({"iscrowd": 1, "difficult": 1}, [110, 110, 130, 130], 50),
        ({"iscrowd": 1, "difficult": 1}, [100, 100, 200, 200], 100),
        ({"iscrowd": 1}, [110, 110, 130, 130], 100),
    ],
)
def test_evaluator_contained_detection_is_ignored_only_by_crowd_box(labels, flags, box, expected_ap):
    dataset = read_labels(replace_boxes(labels, [[10, 10, 40, 40], [100, 100, 100, 100]]))
    dataset.records[0]["annotations"][1] |= flags
    predictions = [[("ball", box, 0.9), ("ball", [10, 10, 50, 50], 0.5)], []]
    results = evaluate_predictions(labels, ["ball"], predictions, dataset=dataset)
    assert (results["AP"], results["AP_COCO"]) == pytest.approx((expected_ap, 100))


def test_find_seen_classes_matches_voc_and_coco_spellings():
    added = ["aeroplane", "diningtable", "Cat", "raccoon"]
    assert find_seen_classes(added, ["airplane", "dining table", "cat", "cup"]) == added[:3]


def test_flatten_seen_class_is_excluded_from_novel_and_base():
    result = EvaluationResult({"new": {"AP": 10.0}, "trained": {"AP": 90.0}, "base": {"AP": 50.0}})
    metrics = result.flatten(added=["new", "trained"], seen=["trained"])
    assert [metrics[f"{group}/AP"] for group in ("novel", "seen", "base")] == [10, 90, 50]
