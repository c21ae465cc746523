"""Merging several detectors' boxes into one set."""

from collections.abc import Sequence

import torch
from detectron2.layers import batched_nms
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor

_SAME_OBJECT_IOU = 0.55


def fuse_detections(predictions: Sequence[Instances], class_mask: Tensor) -> Instances:
    """Return one box for each object and class, sorted by score.

    Each detector contributes its best box on an object, and the fused box is their score-weighted mean. The fused score
    is the mean over the detectors that support the class, with 0 for those that have no box there.

    Args:
        predictions: the detections of each of M detectors in one image.
        class_mask: bool [M, C], the classes that each detector supports.
    """
    detections = Instances.cat(list(predictions))
    if not len(detections):
        return detections
    detector_indices = torch.cat([torch.full((len(each),), index) for index, each in enumerate(predictions)])
    kept = batched_nms(detections.pred_boxes.tensor, detections.scores, detections.pred_classes, _SAME_OBJECT_IOU)
    clusters = detections[kept]
    is_member = pairwise_iou(clusters.pred_boxes, detections.pred_boxes) > _SAME_OBJECT_IOU
    is_member &= clusters.pred_classes[:, None] == detections.pred_classes
    is_member &= is_member.cumsum(0) == 1  # A box between two objects joins only the one with the higher score.
    detector_masks = detector_indices == torch.arange(len(predictions))[:, None]
    best_scores, best_indices = (is_member[:, None] * detector_masks * detections.scores).max(2)  # [objects, M]
    weights = best_scores / best_scores.sum(1, keepdim=True)
    clusters.pred_boxes = Boxes((weights[..., None] * detections.pred_boxes.tensor[best_indices]).sum(1))
    clusters.scores = best_scores.sum(1) / class_mask.sum(0)[clusters.pred_classes]
    return clusters[clusters.scores.argsort(descending=True, stable=True)]
