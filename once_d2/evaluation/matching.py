"""COCO's matching of detections to ground truth, without the conventions that penalize a correct detector."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from pycocotools import mask
from pycocotools.cocoeval import COCOeval

from once_d2.data.dataset import Record
from once_d2.utils.compat import HAS_FAST_COCO_EVAL

_Evaluation: Any = COCOeval
if HAS_FAST_COCO_EVAL:
    from detectron2.evaluation.fast_eval_api import COCOeval_opt

    _Evaluation = COCOeval_opt


def evaluate_all_detections(standard: Any) -> Any:
    """Repeat the COCOeval `standard` with no limit on detections, and return it accumulated.

    Ground-truth boxes are clipped to their image, and then so are the corresponding detections. An annotation
    with "difficult" is ignored together with the detections that match it by IoU, as in the VOC devkit, whereas a
    crowd box absorbs every detection inside it.
    """
    evaluation_class = _BoxEvaluation if standard.params.iouType == "bbox" else _Evaluation
    evaluation = evaluation_class(standard.cocoGt, standard.cocoDt, standard.params.iouType)
    evaluation.params = deepcopy(standard.params)
    evaluation.params.maxDets = [max(map(len, standard.cocoDt.imgToAnns.values()))]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


class _BoxEvaluation(_Evaluation):
    def _prepare(self) -> None:
        super()._prepare()
        for key, gt_annotations in self._gts.items():
            image = self.cocoGt.imgs[key[0]]
            clipped = [_clip_annotation(annotation, image) for annotation in gt_annotations]
            if clipped != gt_annotations:
                self._gts[key] = [annotation for annotation in clipped if min(annotation["bbox"][2:]) > 0]
                self._dts[key] = [_clip_annotation(detection, image) for detection in self._dts[key]]

    def computeIoU(self, image_id: int, category_id: int) -> Any:
        gt_annotations = self._gts[image_id, category_id]
        detections = sorted(self._dts[image_id, category_id], key=lambda detection: -detection["score"])
        is_crowd = [int(annotation["iscrowd"] and not annotation.get("difficult")) for annotation in gt_annotations]
        return mask.iou([each["bbox"] for each in detections], [each["bbox"] for each in gt_annotations], is_crowd)


def _clip_annotation(annotation: Record, image: Mapping[str, Any]) -> Record:
    x, y, width, height = annotation["bbox"]
    if x >= 0 and y >= 0 and x + width <= image["width"] and y + height <= image["height"]:
        return annotation
    x0, y0 = max(x, 0), max(y, 0)
    visible_width, visible_height = min(x + width, image["width"]) - x0, min(y + height, image["height"]) - y0
    box = [x0, y0, max(visible_width, 0), max(visible_height, 0)]
    return annotation | {"bbox": box, "area": min(annotation["area"], box[2] * box[3])}
