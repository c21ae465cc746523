"""The paper's object locator (its equations 1 and 2)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from once_d2.codes import FeatureStatistics
from once_d2.codes.filters import CENTER_LAYOUT, LinearFilters
from once_d2.errors import ModelError
from once_d2.structures.box_ops import nms_within_classes

from ..base import ONCE_HEAD_REGISTRY, ClassInputs, OnceHead, split_ignored
from .code import NUM_FILTERS, SIZE_UNIT, apply_in_fixed_batches, compute_center_logits, make_center_filters
from .targets import HEATMAP_LOSSES, Targets


@ONCE_HEAD_REGISTRY.register()
class LinearHead(OnceHead):
    """Only the offsets are shared by all classes."""

    code_layout = CENTER_LAYOUT
    num_filters = NUM_FILTERS
    filters: LinearFilters

    @configurable
    def __init__(
        self,
        *,
        channels: int,
        heatmap_loss: Callable[[Tensor, Tensor], Tensor],
        gaussian_spread: float,
        size_weight: float,
        score_thresh: float,
        nms_thresh: float,
        detections_per_class: int,
    ):
        super().__init__()
        self.filters = make_center_filters(channels)
        self.offsets = nn.Linear(channels, 2)
        nn.init.zeros_(self.offsets.weight)
        nn.init.constant_(self.offsets.bias, 0.5)
        self.heatmap_loss = heatmap_loss
        self.gaussian_spread = gaussian_spread
        self.size_weight = size_weight
        self.score_thresh = score_thresh
        self.nms_thresh = nms_thresh
        self.detections_per_class = detections_per_class

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        keys = cfg.MODEL.ONCE.LINEAR_HEAD
        if keys.HEATMAP_LOSS not in HEATMAP_LOSSES:
            raise ModelError(f"HEATMAP_LOSS must be {' or '.join(HEATMAP_LOSSES)}, got {keys.HEATMAP_LOSS!r}.")
        return {
            "channels": input_shape[cfg.MODEL.ONCE.CODE_FEATURE].channels,
            "heatmap_loss": HEATMAP_LOSSES[keys.HEATMAP_LOSS],
            "gaussian_spread": keys.GAUSSIAN_SPREAD,
            "size_weight": keys.SIZE_WEIGHT,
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
        maps = features[feature_stats.feature]
        return self._compute_logits(_flatten_cells(maps), codes).sigmoid().unflatten(2, maps.shape[2:])

    def losses(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        targets: Sequence[Instances],
        class_inputs: ClassInputs | None = None,
    ) -> dict[str, Tensor]:
        _, _, height, width = features[feature_stats.feature].shape
        cells = _flatten_cells(features[feature_stats.feature])
        targets, ignore_mask = split_ignored(targets, codes.shape[1], (height, width), feature_stats.stride)
        ground_truth = Targets.encode(
            targets, codes.shape[1], (height, width), feature_stats.stride, self.gaussian_spread
        )
        at_centers = cells[ground_truth.images, ground_truth.cells]
        sizes = _predict_sizes(at_centers, codes[ground_truth.images, ground_truth.classes])
        logits = self._compute_logits(cells, codes)
        if ignore_mask is not None:
            logits = torch.where(ignore_mask & (ground_truth.heatmaps < 1), logits.detach(), logits)
        sums = {
            "loss_heatmap": self.heatmap_loss(logits, ground_truth.heatmaps),
            "loss_size": self.size_weight * (sizes - ground_truth.sizes).abs().mean(1).sum(),
            "loss_offset": (self.offsets(at_centers) - ground_truth.offsets).abs().mean(1).sum(),
        }
        return {name: total / max(len(at_centers), 1) for name, total in sums.items()}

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
        cells = _flatten_cells(features[feature_stats.feature][..., :height, :width])
        peaks = apply_in_fixed_batches(
            lambda g: _find_peaks(self._compute_logits(cells, g[None]).unflatten(2, (height, width))), codes
        )
        classes, location_indices = ((peaks > self.score_thresh) & (peaks >= threshold)).nonzero().T
        scores = peaks[classes, location_indices]

        centers = (
            torch.stack([location_indices % width, location_indices // width], 1)
            + self.offsets(cells[0])[location_indices]
        )
        sizes = _predict_sizes(cells[0, location_indices], codes[classes]).clamp(min=0)
        boxes = Boxes(box_convert(torch.cat([centers, sizes], 1), "cxcywh", "xyxy") * feature_stats.stride)
        boxes.clip(image_size)
        detections = Instances(image_size, pred_boxes=boxes, scores=scores, pred_classes=classes)
        return detections[nms_within_classes(boxes.tensor, scores, classes, self.nms_thresh)]

    def _compute_logits(self, cells: Tensor, codes: Tensor) -> Tensor:
        return compute_center_logits(cells, codes, self.filters.class_channels)


def _find_peaks(logits: Tensor) -> Tensor:
    """[1, C, H, W] to scores [C, H * W], which are 0 where a neighbor is better."""
    return (logits.sigmoid() * (logits == F.max_pool2d(logits, 3, 1, 1)))[0].flatten(1)


def _flatten_cells(maps: Tensor) -> Tensor:
    """[B, D, H, W] to [B, H * W, D]."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def _predict_sizes(cells: Tensor, codes: Tensor) -> Tensor:
    """Cells [N, D], each with its own code [N, 3, D + 1], to widths and heights [N, 2] in cells."""
    return SIZE_UNIT * ((codes[:, 1:, :-1] * cells[:, None]).sum(-1) + codes[:, 1:, -1])
