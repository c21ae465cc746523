"""One box for each object, with every label that fits it."""

from detectron2.structures import Instances
from torch import Tensor

from once_d2.structures.box_ops import cluster_boxes

_MERGE_IOU_THRESHOLD = 0.6  # Above the usual IoU of two touching or nested objects.


def merge_labels[Result: Instances](detections: Result, class_count: int) -> Result:
    """Merge each box into the highest-scoring one that covers the same object, whatever their classes.

    Returns:
        The remaining boxes, by descending score. `pred_classes` and `scores` give each one's best label, and
        `class_scores` [N, class_count] all its labels, with 0 for the classes that did not detect it.
    """
    scores, order = detections.scores.sort(descending=True, stable=True)
    cluster_indices = cluster_boxes(detections.pred_boxes.tensor[order], _MERGE_IOU_THRESHOLD)
    kept_indices, object_indices = cluster_indices.unique(return_inverse=True)
    objects = detections[order[kept_indices]]
    objects.class_scores = scores.new_zeros(len(objects), class_count)
    flat_indices = object_indices * class_count + detections.pred_classes[order]
    objects.class_scores.view(-1).scatter_reduce_(0, flat_indices, scores, "amax")
    return objects


def sort_labels(class_scores: Tensor) -> list[tuple[int, float]]:
    """The nonzero entries of one row of `class_scores` as (class index, score), by descending score."""
    scores, classes = class_scores.sort(descending=True, stable=True)
    return list(zip(classes[scores > 0].tolist(), scores[scores > 0].tolist(), strict=True))
