"""The article's 1x1 convolutions, which have no weights but the codes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import clip_boxes_to_image

from once_d2.codes import FeatureStatistics
from once_d2.codes.filters import GRID_LAYOUT, MIN_BOX_CENTERNESS, LinearFilters
from once_d2.structures.box_ops import apply_box_voting, compute_paired_iou, get_cell_centers
from once_d2.structures.targets import compute_box_weights

from ..base import ONCE_HEAD_REGISTRY, ClassInputs, OnceHead, make_empty_detections, sort_by_score, split_ignored
from ..linear.code import apply_in_fixed_batches, compute_center_logits
from . import boxes as coding

_INITIAL_CODE_BIASES = [-5.0, 0, 0, -1.7, -1.7]
_CLASS_GAIN, _BOX_GAIN = 10.0, 3.0  # Features of unit length need large weights.
_CLASS_LOSS_WEIGHT, _BOX_LOSS_WEIGHT = 0.1, 4.0
_CLASS_BATCH_SIZE = 20  # Bounds memory in voting.


@ONCE_HEAD_REGISTRY.register()
class GridHead(OnceHead):
    code_layout = GRID_LAYOUT
    num_filters = 5
    filters: LinearFilters

    @configurable
    def __init__(
        self,
        *,
        class_dim: int,
        box_dim: int,
        positive_weight: float,
        score_thresh: float,
        nms_thresh: float,
        detections_per_class: int,
    ):
        super().__init__()
        initial_code, gain = torch.zeros(2, self.num_filters, class_dim + box_dim + 1)
        initial_code[:, -1] = torch.tensor(_INITIAL_CODE_BIASES)
        gain[0], gain[1:], gain[:, -1] = _CLASS_GAIN, _BOX_GAIN, 1
        self.filters = LinearFilters(
            class_channels=slice(class_dim),
            box_channels=slice(class_dim, class_dim + box_dim),
            box_targets=coding.encode_logits,
            max_distance=coding.MAX_SHIFT,
            initial_code=initial_code,
            gain=gain,
        )
        self.positive_weight = positive_weight
        self.score_thresh = score_thresh
        self.nms_thresh = nms_thresh
        self.detections_per_class = detections_per_class

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        keys = cfg.MODEL.ONCE.GRID_HEAD
        return {
            "class_dim": cfg.MODEL.LEVELS_NECK.CLASS_DIM,
            "box_dim": cfg.MODEL.LEVELS_NECK.BOX_DIM,
            "positive_weight": keys.POSITIVE_WEIGHT,
            "score_thresh": keys.SCORE_FLOOR,
            "nms_thresh": keys.NMS_THRESH,
            "detections_per_class": keys.DETECTIONS_PER_CLASS,
        }

    def compute_heatmaps(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        class_inputs: ClassInputs | None = None,
    ) -> Tensor:
        cells = feature_stats.get_cells(features)
        return self._compute_logits(cells.flatten(1, 2), codes).sigmoid().unflatten(2, cells.shape[1:3])

    def losses(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        targets: Sequence[Instances],
        class_inputs: ClassInputs | None = None,
    ) -> dict[str, Tensor]:
        """Cells near an object's center regress its box, with the score target √centerness × IoU."""
        _, _, height, width = features[feature_stats.feature].shape
        cells = feature_stats.get_cells(features).flatten(1, 2)
        targets, ignore_mask = split_ignored(targets, codes.shape[1], (height, width), feature_stats.stride)
        boxes = torch.cat([each.gt_boxes.tensor for each in targets]) / feature_stats.stride
        classes = torch.cat([each.gt_classes for each in targets])
        images = torch.cat([torch.full_like(each.gt_classes, index) for index, each in enumerate(targets)])

        centerness, grids = self.filters.compute_centerness(boxes, height, width), images * codes.shape[1] + classes
        max_centerness = centerness.new_zeros(codes.shape[:2].numel(), height * width)
        max_centerness.scatter_reduce_(0, grids[:, None].expand_as(centerness), centerness, "amax")
        centerness = centerness * ((centerness >= MIN_BOX_CENTERNESS) & (centerness == max_centerness[grids]))
        gt_indices, location_indices = centerness.nonzero().T

        points = get_cell_centers(height, width, cells.device)[location_indices]
        values = self._compute_box_values(
            cells[images[gt_indices], location_indices], codes[images, classes][gt_indices]
        )
        errors = coding.compute_relative_errors(values, coding.encode(boxes[gt_indices], points))
        box_weights = (F.normalize(centerness, p=1) * compute_box_weights(boxes)[:, None])[gt_indices, location_indices]

        quality = torch.zeros_like(max_centerness)
        ious = compute_paired_iou(coding.decode(values.detach(), points), boxes[gt_indices])
        quality[grids[gt_indices], location_indices] = centerness[gt_indices, location_indices].sqrt() * ious
        background = 1.0 if ignore_mask is None else (~ignore_mask).flatten(0, 1).float()
        weights = torch.where(quality > 0, self.positive_weight, background)
        logits = self._compute_logits(cells, codes).flatten(0, 1)
        sums = {
            "loss_heatmap": _CLASS_LOSS_WEIGHT
            * F.binary_cross_entropy_with_logits(logits, quality, weights, reduction="sum"),
            "loss_size": _BOX_LOSS_WEIGHT * (box_weights * errors).sum(),
        }
        return {name: total / max(len(boxes), 1) for name, total in sums.items()}

    def detect(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        image_size: tuple[int, int],
        threshold: float = 0.0,
        class_inputs: ClassInputs | None = None,
    ) -> Instances:
        height, width = (-(-side // feature_stats.stride) for side in image_size)
        cells = feature_stats.get_cells(features)[:, :height, :width].flatten(1, 2)
        points = get_cell_centers(height, width, cells.device)
        scores = apply_in_fixed_batches(lambda group: self._compute_logits(cells, group[None])[0].sigmoid(), codes)
        is_candidate = (scores > self.score_thresh) & (scores.amax(1, keepdim=True) >= threshold)
        detections = [make_empty_detections(codes)]
        for labels in is_candidate.any(1).nonzero()[:, 0].split(_CLASS_BATCH_SIZE):
            members, location_indices = is_candidate[labels].nonzero().T
            classes = labels[members]
            values = self._compute_box_values(cells[0, location_indices], codes[classes])
            boxes = clip_boxes_to_image(
                coding.decode(values, points[location_indices]) * feature_stats.stride, image_size
            )
            is_nonempty = (boxes[:, 2:] > boxes[:, :2]).all(1)
            candidates = boxes[is_nonempty], scores[classes, location_indices][is_nonempty], classes[is_nonempty]
            detections.append(apply_box_voting(*candidates, self.nms_thresh, sharpness=1))
        return sort_by_score(detections, image_size)

    def _compute_logits(self, cells: Tensor, codes: Tensor) -> Tensor:
        return compute_center_logits(cells, codes, self.filters.class_channels)

    def _compute_box_values(self, cells: Tensor, codes: Tensor) -> Tensor:
        """Cells [N, D] and their codes [N, 5, D + 1] to encoded boxes [N, 4]."""
        channels = self.filters.box_channels
        return ((codes[..., 1:, channels] * cells[:, None, channels]).sum(-1) + codes[..., 1:, -1]).sigmoid()
