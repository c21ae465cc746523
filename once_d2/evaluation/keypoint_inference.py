"""Running a model on a test set with keypoints."""

from collections.abc import Mapping, Sequence

import torch
from detectron2.evaluation import inference_context
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from once_d2.codes.class_store import ClassParameters
from once_d2.data import Dataset
from once_d2.data.dataset import load_record_image
from once_d2.data.datasets.keypoint_classes import get_keypoint_class_name, make_square_tile
from once_d2.data.keypoints import get_keypoint_names
from once_d2.errors import LabelError
from once_d2.inference.keypoints import locate_keypoints
from once_d2.inference.predictor import Predictor
from once_d2.structures.box_ops import find_subpixel_peaks

from .keypoints import KeypointEvaluator
from .metrics import Metrics

_MAX_DETECTIONS = 20  # In an image, as in COCO's keypoint task.
_MIN_SCORE_RATIO = 0.5  # Of the default threshold. Every box costs a pass of the backbone.


@torch.no_grad()
def evaluate_keypoints(
    predictor: Predictor, parameters: ClassParameters, dataset: Dataset, name: str
) -> dict[str, Metrics]:
    """Return the metrics of the class `name` in the ground-truth boxes ("true") and in "detected" boxes."""
    model, codes, evaluator = predictor.model, parameters.keypoint_codes, KeypointEvaluator(dataset, name)
    assert codes is not None
    model_names, gt_names = parameters.record.point_names, evaluator.keypoint_names
    if len(model_names) != len(gt_names):
        raise LabelError(
            f"{dataset.name} has {len(gt_names)} keypoints for {name!r}, and the detector has {len(model_names)}."
        )
    order = (
        [model_names.index(keypoint) for keypoint in gt_names]
        if set(model_names) == set(gt_names)
        else list(range(len(model_names)))
    )

    def predict_keypoints(image: Image.Image, boxes: Tensor) -> Tensor:
        keypoints = [locate_keypoints(model, codes, image, box).points[order] for box in boxes]
        return torch.stack(keypoints) if keypoints else torch.zeros(0, len(model_names), 3)

    gt_box_results, detected_box_results = [], []
    threshold = _MIN_SCORE_RATIO * predictor.default_threshold
    for record, gt_boxes in zip(
        tqdm(dataset.records, name, disable=None, leave=False), evaluator.gt_boxes, strict=True
    ):
        image = Image.fromarray(load_record_image(record))
        detections = predictor.detect(image, {name: parameters}, threshold)[:_MAX_DETECTIONS]
        gt_box_results.append(predict_keypoints(image, gt_boxes))
        detected_box_results.append(
            (detections.pred_boxes.tensor, detections.scores, predict_keypoints(image, detections.pred_boxes.tensor))
        )
    return {
        "true": evaluator.evaluate_in_gt_boxes(gt_box_results),
        "detected": evaluator.evaluate_in_detected_boxes(detected_box_results),
    }


class KeypointClassEvaluator:
    """For the paper's method, in which each keypoint is a class of its own. It uses the ground-truth boxes."""

    def __init__(self, dataset: Dataset):
        self.evaluators = {name: KeypointEvaluator(dataset, name) for name in get_keypoint_names(dataset)}
        if not self.evaluators:
            raise LabelError(f"{dataset.name} has no labeled keypoint.")

    @torch.no_grad()
    def evaluate(self, predictor: Predictor, code_sets: Sequence[Mapping[str, Tensor]]) -> list[Metrics]:
        """Return the mean metrics over categories for each of `code_sets` (codes by class name), encoding each crop
        once.
        """
        model, by_category = predictor.model, []
        with inference_context(model):
            for name, evaluator in self.evaluators.items():
                classes = [get_keypoint_class_name(name, keypoint) for keypoint in evaluator.keypoint_names]
                if missing := [each for each in classes if not all(each in codes for codes in code_sets)]:
                    raise LabelError(f"The support has no example of {missing[0]!r}.")
                codes = torch.stack([code_set[each] for code_set in code_sets for each in classes]).to(model.device)
                keypoints = [
                    _find_keypoint_peaks(predictor, record, boxes, codes).unflatten(1, (len(code_sets), -1))
                    for record, boxes in zip(evaluator.records, evaluator.gt_boxes, strict=True)
                ]
                by_category.append(
                    [evaluator.evaluate_in_gt_boxes([each[:, i] for each in keypoints]) for i in range(len(code_sets))]
                )
        return [
            {key: sum(row[key] for row in rows) / len(rows) for key in rows[0]}
            for rows in zip(*by_category, strict=True)
        ]


def _find_keypoint_peaks(predictor: Predictor, record: dict, boxes: Tensor, codes: Tensor) -> Tensor:
    """[N, C, 3]: x, y and score, in each of boxes [N, 4] for each of codes [C, F, D + 1]."""
    model, keypoints = predictor.model, torch.zeros(len(boxes), len(codes), 3)
    image = Image.fromarray(load_record_image(record)) if len(boxes) else None
    for row, box in zip(keypoints, boxes, strict=True):
        tile = make_square_tile(box.tolist())
        assert image is not None
        features = model.extract_features(predictor.mapper(tile.extract_pixels(image))["image"])
        heatmaps = model.head.compute_heatmaps(features, model.code_space, codes[None])[0].float().cpu()
        origin, step = tile.get_grid_geometry(heatmaps.shape[1], heatmaps.shape[2], box)
        row[:, :2], row[:, 2] = origin + step * find_subpixel_peaks(heatmaps.log()), heatmaps.amax((1, 2))
    return keypoints
