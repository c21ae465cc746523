"""PCK, and COCO's OKS AP and AR, for one class at a time, since each class has its own keypoints and sigmas."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.data.datasets.builtin_meta import COCO_PERSON_KEYPOINT_NAMES
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances
from pycocotools.cocoeval import Params
from torch import Tensor

from once_d2.data import Dataset
from once_d2.data.dataset import Record, has_keypoints
from once_d2.data.keypoints import get_keypoint_instances, get_keypoint_names
from once_d2.errors import LabelError
from once_d2.utils.compat import HAS_FAST_COCO_EVAL

from .coco import register_ground_truth
from .matching import evaluate_all_detections
from .metrics import Metrics

OKS_METRICS = ("AP", "AP50", "AR", "AR50")

_PCK_TOLERANCE = 0.2  # Of the box's longer side.
_PERSON_SIGMAS = dict(zip(COCO_PERSON_KEYPOINT_NAMES, Params("keypoints").kpt_oks_sigmas.tolist(), strict=True))
_OTHER_SIGMA = 0.07  # About the mean of a person's.


class KeypointEvaluator(COCOEvaluator):
    """A reusable evaluator. Keypoints are [..., P, 3]: x, y in image pixels and score, ordered as `keypoint_names`."""

    def __init__(self, dataset: Dataset, class_name: str):
        dataset = dataset.select_classes([class_name])
        self.keypoint_names = get_keypoint_names(dataset)[class_name]
        count = len(self.keypoint_names)
        sigmas = dataset.categories.get(class_name, {}).get("sigmas")
        sigmas = sigmas or [_PERSON_SIGMAS.get(name, _OTHER_SIGMA) for name in self.keypoint_names]
        if len(sigmas) != count or min(sigmas) <= 0:
            raise LabelError(
                f"{dataset.name}: {class_name!r} needs one positive sigma for each of its {count} keypoints."
            )
        self.records = dataset.records
        gt_instances = [get_keypoint_instances(record, 0, count) for record in dataset.records]
        self.gt_boxes = [torch.tensor(boxes).float() for boxes, _ in gt_instances]  # By image.
        self._gt_keypoints = torch.tensor(np.concatenate([keypoints for _, keypoints in gt_instances])).float()

        def pad_keypoints(
            annotation: Record,
        ) -> Record:  # COCOeval ignores an instance whose keypoints are all unlabeled.
            return annotation if has_keypoints(annotation) else annotation | {"keypoints": [0] * 3 * count}

        records = [
            record | {"annotations": list(map(pad_keypoints, record["annotations"]))} for record in dataset.records
        ]
        with register_ground_truth(dataset.with_records(records)) as name:
            super().__init__(name, ("keypoints",), False, use_fast_impl=HAS_FAST_COCO_EVAL, kpt_oks_sigmas=sigmas)

    def evaluate_in_gt_boxes(self, keypoints: Sequence[Tensor]) -> Metrics:
        """Evaluate each image's `keypoints` [N, P, 3], one row for each of its `gt_boxes`, ranked by mean score."""
        boxes, errors = (
            torch.cat(self.gt_boxes),
            (torch.cat(list(keypoints)) - self._gt_keypoints)[..., :2].norm(dim=-1),
        )
        is_near = errors <= _PCK_TOLERANCE * (boxes[:, 2:] - boxes[:, :2]).amax(1, keepdim=True)
        pck = 100 * is_near[self._gt_keypoints[..., 2] > 0].float().mean().item()
        detections = (
            (gt_boxes, each[..., 2].mean(1), each) for gt_boxes, each in zip(self.gt_boxes, keypoints, strict=True)
        )
        return {"PCK": pck} | self.evaluate_in_detected_boxes(detections)

    def evaluate_in_detected_boxes(self, detections: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Metrics:
        """Evaluate each image's boxes [N, 4] (x0, y0, x1, y1 in pixels), scores [N] and keypoints [N, P, 3]."""
        self.reset()
        for index, (boxes, scores, keypoints) in enumerate(detections):
            instances = Instances((0, 0), pred_boxes=Boxes(boxes), scores=scores, pred_classes=0 * scores.long())
            instances.pred_keypoints = keypoints + keypoints.new_tensor([0.5, 0.5, 0])  # detectron2 subtracts 0.5.
            self.process([{"image_id": index}], [{"instances": instances}])
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
            return self.evaluate()["keypoints"]

    def _derive_coco_results(self, coco_eval: Any, iou_type: str, class_names: Any = None) -> Metrics:
        if coco_eval is None:
            return dict.fromkeys(OKS_METRICS, 0.0)
        results = evaluate_all_detections(coco_eval).eval  # Standard COCO counts at most 20 instances in an image.
        precision, recall = results["precision"][:, :, 0, 0, 0].mean(1), results["recall"][:, 0, 0, 0]  # By OKS.
        values = (precision.mean(), precision[0], recall.mean(), recall[0])
        return {metric: 100 * float(value) for metric, value in zip(OKS_METRICS, values, strict=True)}
