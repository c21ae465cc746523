"""The guided head's two stages, joined for training and for detection."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor

from once_d2.codes import ClassRecord, ClassStatistics, FeatureStatistics
from once_d2.codes.box_calibration import compute_box_statistics
from once_d2.codes.prototype import compute_object_mean
from once_d2.codes.ridge import BASE_NEGATIVES
from once_d2.codes.source import RESPONSES
from once_d2.modeling.heads.base import (
    ONCE_HEAD_REGISTRY,
    ClassInputs,
    Detections,
    OnceHead,
    make_empty_detections,
    sort_by_score,
    split_ignored,
)
from once_d2.modeling.heads.localization.cell_encoder import CellEncoder
from once_d2.modeling.heads.localization.proposal_head import ProposalHead
from once_d2.modeling.heads.localization.refinement_head import BoxRefinementHead
from once_d2.modeling.heads.localization.size_features import convert_size_priors
from once_d2.structures.box_ops import apply_box_voting, compute_area, nms_within_classes
from once_d2.structures.tiles import Tile
from once_d2.utils.dynamic_shapes import assume_nonempty

from .calibration import DEFAULT_SIMILARITIES, compute_similarity_bounds, find_base_negatives
from .features import (
    NUM_FILTERS,
    GuidedImageFeatures,
    compute_box_class_scores,
    compute_cell_class_scores,
    compute_class_features,
    compute_object_similarities,
    encode_image,
    get_cell_similarities,
)
from .losses import (
    GroundTruth,
    compute_proposal_losses,
    compute_refinement_losses,
    sample_refinement_boxes,
    sample_size_priors,
)
from .scores import ScoreCalibration, compute_image_level_scores

_PROPOSAL_IOU = 0.5
_TILE_SCORE_THRESH = 0.6  # The minimum image-level score of a cell whose tile is searched.
_CLASS_BATCH_SIZE = 10
_BOX_BATCH_SIZE = 96


@ONCE_HEAD_REGISTRY.register()
class GuidedHead(OnceHead):
    code_layout = RESPONSES
    num_filters = NUM_FILTERS

    @configurable
    def __init__(
        self,
        *,
        image_cues: CellEncoder,
        locator: ProposalHead,
        refiner: BoxRefinementHead,
        refinement_iterations: int,
        refinement_boxes_per_image: int,
        size_prior_prob: float,
        test_response_scales: Sequence[float],
        score_filter: int,
        low_similarity_score_cap: float,
        default_threshold: float,
        proposal_thresh: float,
        nms_thresh: float,
        detections_per_class: int,
        base_negative_count: int,
        base_negative_weight: float,
    ):
        super().__init__()
        self.image_cues = image_cues
        self.locator = locator
        self.refiner = refiner
        self.refinement_iterations = refinement_iterations
        self.refinement_boxes_per_image = refinement_boxes_per_image
        self.size_prior_prob = size_prior_prob
        self.test_response_scales = test_response_scales
        self.score_filter = score_filter
        self.low_similarity_score_cap = low_similarity_score_cap
        self.default_threshold = default_threshold
        self.proposal_thresh = proposal_thresh
        self.nms_thresh = nms_thresh
        self.detections_per_class = detections_per_class
        self.base_negative_count = base_negative_count
        self.base_negative_weight = base_negative_weight

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        head, refiner = cfg.MODEL.ONCE.GUIDED_HEAD, cfg.MODEL.ONCE.REFINER
        image_cues = CellEncoder(
            {name: shape.channels for name, shape in input_shape.items()}, head.PROJECTION_DIM, head.PROJECTION_DROPOUT
        )
        return {
            "image_cues": image_cues,
            "locator": ProposalHead(image_cues.channels, head.CONV_DIM, head.DILATIONS),
            "refiner": BoxRefinementHead(image_cues.channels, len(input_shape), refiner.CONV_DIM, refiner.FC_DIM),
            "refinement_iterations": refiner.PASSES,
            "refinement_boxes_per_image": refiner.BOXES_PER_IMAGE,
            "size_prior_prob": head.SIZE_HINT_SHARE,
            "test_response_scales": head.TEST_GAINS,
            "score_filter": head.SCORE_FILTER,
            "low_similarity_score_cap": head.LOOKALIKE_SCORE,
            "default_threshold": cfg.MODEL.ONCE.SCORE_THRESH,
            "proposal_thresh": head.PROPOSAL_THRESH,
            "nms_thresh": head.NMS_THRESH,
            "detections_per_class": head.DETECTIONS_PER_CLASS,
            "base_negative_count": cfg.MODEL.ONCE.RIDGE.FAMILIAR_CLASSES,
            "base_negative_weight": cfg.MODEL.ONCE.RIDGE.FAMILIAR_WEIGHT,
        }

    def extend_feature_statistics(self, feature_stats: FeatureStatistics) -> None:
        means = torch.zeros(self.base_negative_count, len(feature_stats.mean))
        feature_stats.register_buffer("familiar", means, persistent=self.base_negative_count > 0)

    def extend_statistics(self, statistics: ClassStatistics, feature_stats: FeatureStatistics) -> ClassStatistics:
        if self.training or "object_sum" not in statistics:
            return statistics
        cells = find_base_negatives(compute_object_mean(statistics).float(), feature_stats)
        return statistics | {BASE_NEGATIVES: torch.nn.functional.pad(cells, (1, 0), value=self.base_negative_weight)}

    def prepare_class(
        self, record: ClassRecord, statistics: ClassStatistics, code: Tensor, feature_stats: FeatureStatistics
    ) -> Any:
        return compute_similarity_bounds(statistics, code, feature_stats)

    def compute_heatmaps(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        class_inputs: ClassInputs | None = None,
    ) -> Tensor:
        image = encode_image(self.image_cues, features, feature_stats)
        class_maps = compute_class_features(image, feature_stats, codes, self.test_response_scales)
        size_priors = _read_class_inputs(class_inputs, codes.flatten(0, 1))[1].unflatten(0, codes.shape[:2])
        logits, *_ = self.locator(image.maps, class_maps, size_priors)
        return logits.sigmoid().unflatten(2, class_maps.shape[-2:])

    def losses(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        targets: Sequence[Instances],
        class_inputs: ClassInputs | None = None,
    ) -> dict[str, Tensor]:
        image = encode_image(self.image_cues, features, feature_stats)
        class_maps = compute_class_features(image, feature_stats, codes)
        height, width = class_maps.shape[-2:]
        targets, ignore_mask = split_ignored(targets, codes.shape[1], (height, width), feature_stats.stride)
        ground_truth = GroundTruth.from_instances(targets, feature_stats.stride)
        size_priors = sample_size_priors(ground_truth, codes.shape[1], self.size_prior_prob)
        logits, boxes, _ = self.locator(image.maps, class_maps, size_priors)
        before, classes = sample_refinement_boxes(
            logits.detach(), boxes.detach(), ground_truth, self.refinement_boxes_per_image
        )
        after, iou_logits = self.refiner(image.maps, image.directions, class_maps, before, classes, size_priors)
        return {
            **compute_proposal_losses(logits, boxes, ground_truth, height, width, ignore_mask),
            **compute_refinement_losses(before, after, iou_logits, classes, ground_truth),
        }

    def detect(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        image_size: tuple[int, int],
        threshold: float = 0.0,
        class_inputs: ClassInputs | None = None,
    ) -> Instances:
        image = encode_image(self.image_cues, features, feature_stats)
        limits = codes.new_tensor(image_size[::-1] * 2) / feature_stats.stride
        similarities, size_priors = _read_class_inputs(class_inputs, codes)
        calibration = ScoreCalibration.from_class_scores(
            compute_cell_class_scores(image, feature_stats, codes), similarities
        )
        present = (calibration.get_upper_bounds() >= max(threshold, 1e-6)).nonzero()[:, 0]
        detections = [make_empty_detections(codes)]
        # Groups bound memory, and on a CPU keep the working set near the size of its cache.
        for labels in present.split(_CLASS_BATCH_SIZE * _get_batch_multiplier(codes)) if len(present) else ():
            class_arguments = codes[labels], calibration[labels], size_priors[labels]
            boxes, scores, classes = self.predict_boxes(image, feature_stats, *class_arguments, limits, threshold)
            detections.append((boxes * feature_stats.stride, scores, labels[classes]))
        return sort_by_score(detections, image_size)

    def compute_presence_mask(
        self, features: Mapping[str, Tensor], feature_stats: FeatureStatistics, codes: Tensor, class_inputs: ClassInputs
    ) -> Tensor:
        similarities, _ = _read_class_inputs(class_inputs, codes)
        return (
            compute_image_level_scores(
                compute_cell_class_scores(encode_image(self.image_cues, features, feature_stats), feature_stats, codes),
                similarities,
            )
            > _TILE_SCORE_THRESH
        )

    def compute_box_statistics(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        code: Tensor,
        boxes: Tensor,
        tile: Tile,
        side: float,
    ) -> Tensor:
        """Return the box statistics [3, 7] of annotated boxes [K, 4], in cells of `tile`, against their refinements."""
        image = encode_image(self.image_cues, features, feature_stats)
        height, width = image.cells.shape[1:3]
        class_maps = compute_class_features(image, feature_stats, code[None, None], self.test_response_scales)
        classes = boxes.new_zeros(len(boxes), dtype=torch.int64)
        limits = boxes.new_tensor([width, height] * 2)
        refined, _ = self._refine_boxes(image, class_maps, boxes.new_zeros(1, 2), boxes, classes, limits)
        return compute_box_statistics(
            tile.to_image(boxes * feature_stats.stride), tile.to_image(refined * feature_stats.stride), side
        ).cpu()

    def predict_boxes(
        self,
        image: GuidedImageFeatures,
        feature_stats: FeatureStatistics,
        codes: Tensor,
        calibration: ScoreCalibration,
        size_priors: Tensor,
        limits: Tensor,
        threshold: float,
    ) -> Detections:
        """Propose, refine, score and suppress boxes, in cells, for codes [C, F, D + 1] with `size_priors` [C, 2].

        `limits` [4] holds the maximum x0, y0, x1 and y1. Boxes that cannot reach `threshold` are skipped.
        """
        class_maps = compute_class_features(image, feature_stats, codes[None], self.test_response_scales)
        boxes, scores, classes = self._propose_boxes(image, class_maps, size_priors, limits)
        keep_mask = calibration[classes].get_upper_bounds(scores) >= threshold
        boxes, scores, classes = assume_nonempty(boxes[keep_mask]), scores[keep_mask], classes[keep_mask]
        boxes, ious = self._refine_boxes(image, class_maps, size_priors, boxes, classes, limits)
        class_scores = compute_box_class_scores(image, feature_stats, codes[:, self.score_filter], boxes, classes)
        scores = calibration[classes].compute_scores(scores, ious, class_scores)
        similarities = compute_object_similarities(image, feature_stats, codes, boxes, classes)
        scores = calibration[classes].cap_low_similarity_scores(
            scores, similarities, self.low_similarity_score_cap, self.default_threshold
        )
        is_valid = (scores > 0) & (compute_area(boxes) > 0)
        boxes, scores, classes = boxes[is_valid], scores[is_valid], classes[is_valid]
        keep = nms_within_classes(boxes, scores, classes, self.nms_thresh)
        return boxes[keep], scores[keep], classes[keep]

    def _propose_boxes(
        self, image: GuidedImageFeatures, class_maps: Tensor, size_priors: Tensor, limits: Tensor
    ) -> Detections:
        """The proposal head's boxes, after NMS within each class. Every class gets at least one."""
        logits, boxes, _ = self.locator(image.maps, class_maps, size_priors[None])
        boxes = _clip_boxes(boxes[0], limits)
        scores = logits[0].sigmoid().clamp(min=1e-6) * (compute_area(boxes) > 0)
        proposal_scores = scores * get_cell_similarities(class_maps)[0].flatten(1).clamp(min=1e-3)
        classes, cells = (
            (proposal_scores >= proposal_scores.amax(1, keepdim=True).clamp(max=self.proposal_thresh))
            .nonzero()
            .unbind(1)
        )
        return apply_box_voting(boxes[classes, cells], scores[classes, cells], classes, _PROPOSAL_IOU)

    def _refine_boxes(
        self,
        image: GuidedImageFeatures,
        class_maps: Tensor,
        size_priors: Tensor,
        boxes: Tensor,
        classes: Tensor,
        limits: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_exporting():  # A graph has a fixed number of batches.
            return self._refine_batch(image, class_maps, size_priors, boxes, classes, limits)
        size = _BOX_BATCH_SIZE * _get_batch_multiplier(boxes)
        parts = zip(boxes.split(size), classes.split(size), strict=True)
        refined, ious = zip(
            *(self._refine_batch(image, class_maps, size_priors, *part, limits) for part in parts), strict=True
        )
        return torch.cat(refined), torch.cat(ious)

    def _refine_batch(
        self,
        image: GuidedImageFeatures,
        class_maps: Tensor,
        size_priors: Tensor,
        boxes: Tensor,
        classes: Tensor,
        limits: Tensor,
    ) -> tuple[Tensor, Tensor]:
        for _ in range(self.refinement_iterations):
            corrected, iou_logits = self.refiner(
                image.maps, image.directions, class_maps, boxes[None], classes[None], size_priors[None]
            )
            boxes = _clip_boxes(corrected[0], limits)
        return boxes, iou_logits[0].sigmoid()


def _read_class_inputs(class_inputs: ClassInputs | None, codes: Tensor) -> tuple[Tensor, Tensor]:
    """The similarity bounds [C, 2] and size priors [C, 2] of codes [C, F, D + 1]."""
    if class_inputs is None:
        return codes.new_tensor(DEFAULT_SIMILARITIES).expand(len(codes), 2), codes.new_zeros(len(codes), 2)
    return codes.new_tensor(class_inputs.states).view(-1, 2), convert_size_priors(class_inputs.size_priors)


def _get_batch_multiplier(like: Tensor) -> int:
    """Return the factor on batch sizes for the device of `like`."""
    return 10 if like.is_cuda else 1


def _clip_boxes(boxes: Tensor, limits: Tensor) -> Tensor:
    return boxes.clamp(min=0).minimum(limits)
