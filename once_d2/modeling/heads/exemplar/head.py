"""The exemplar head's stages, joined for training and for detection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn
from torchvision.ops import nms

from once_d2.codes import ClassRecord, ClassStatistics, FeatureStatistics
from once_d2.codes.descriptors import ImageMaps
from once_d2.codes.sizes import SIZE_PRIOR_DIM
from once_d2.codes.source import RESPONSES
from once_d2.codes.space import compute_box_coverage
from once_d2.errors import ClassFileError, ModelError
from once_d2.structures.box_ops import apply_box_voting, compute_paired_iou
from once_d2.utils.dynamic_shapes import assume_nonempty

from ..base import ONCE_HEAD_REGISTRY, ClassInputs, OnceHead, make_empty_detections, sort_by_score
from .class_encoder import ClassEncoder, PresenceClassifier, summarize_classes
from .class_state import ClassState, make_joint_states, solve_states
from .exemplar_code import ExemplarCode
from .image_encoder import ImageEncoder, ImageFeatures
from .losses import (
    PairTargets,
    compute_box_loss,
    compute_dense_losses,
    compute_iou_loss,
    compute_presence_loss,
    compute_score_losses,
    sample_rois,
)
from .proposal_network import DenseOutputs, ProposalNetwork
from .responses import FILTER_COUNT, compute_class_maps, compute_code_maps, get_map_count
from .roi_networks import BoxNetwork, ScoreNetwork

_DEFAULT_LOG_SIZE = 1.5  # In cells, for a class of unknown size.
_MIN_EXAMPLE_SCORE, _MIN_EXAMPLE_IOU = 0.05, 0.3  # Below these, the head has missed an example.
_PRESENCE_BATCH_SIZE = 256
_PRESENCE_TOLERANCE = 1e-3  # A batched product may round differently from one class's own.


@dataclass(frozen=True)
class InferenceOptions:
    """config.py describes these, under MODEL.ONCE.EXEMPLAR_HEAD."""

    presence_thresh: float
    tile_presence_thresh: float
    tile_center_thresh: float
    proposal_thresh: float
    refined_thresh: float
    proposal_nms_thresh: float
    refined_nms_thresh: float
    score_bound: float
    quality_weight: float
    joint_negatives: int
    nms_thresh: float


@dataclass(frozen=True)
class PairInputs:
    """What the stages share for P (image, class) pairs."""

    image: ImageFeatures
    code_maps: Tensor  # [P, 6, N]
    summaries: Tensor  # [P, K], from `summarize_classes`
    size_priors: Tensor  # [P, 8]
    log_sizes: Tensor  # [P, 2]: the expected width and height in cells


@ONCE_HEAD_REGISTRY.register()
class ExemplarHead(OnceHead):
    """A class with no stored example, such as a base class, is detected from its code alone."""

    code_layout = RESPONSES
    num_filters = FILTER_COUNT
    uses_exemplars = True

    @configurable
    def __init__(
        self,
        *,
        levels: Sequence[str],
        channel_count: int,
        stride: int,
        dropout: float,
        rois_per_pair: int,
        detections_per_class: int,
        options: InferenceOptions,
    ):
        super().__init__()
        self.levels, level_count = tuple(levels), len(levels)
        self.image_encoder = ImageEncoder(levels, channel_count, stride, dropout)
        self.class_encoder = ClassEncoder(level_count)
        self.presence_classifier = PresenceClassifier()
        self.proposal_network = ProposalNetwork(
            get_map_count(level_count), self.image_encoder.cell_encoder.channels, level_count
        )
        self.box_network = BoxNetwork(level_count)
        self.score_network = ScoreNetwork(level_count)
        self.rois_per_pair = rois_per_pair
        self.detections_per_class = detections_per_class
        self.options = options

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        keys, shape = cfg.MODEL.ONCE.EXEMPLAR_HEAD, input_shape[cfg.MODEL.ONCE.CODE_FEATURE]
        if list(input_shape)[-1] != cfg.MODEL.ONCE.CODE_FEATURE or len(set(input_shape.values())) > 1:
            raise ModelError("ExemplarHead needs backbone outputs of one shape, with MODEL.ONCE.CODE_FEATURE the last.")
        return {
            "levels": list(input_shape),
            "channel_count": shape.channels,
            "stride": shape.stride,
            "dropout": keys.DROPOUT,
            "rois_per_pair": keys.ROIS_PER_PAIR,
            "detections_per_class": keys.DETECTIONS_PER_CLASS,
            "options": InferenceOptions(*(keys[field.name.upper()] for field in fields(InferenceOptions))),
        }

    def train(self, mode: bool = True) -> Self:
        """BatchNorm statistics stay fixed, since a batch holds few domains."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def prepare_class(
        self, record: ClassRecord, statistics: ClassStatistics, code: Tensor, feature_stats: FeatureStatistics
    ) -> ClassState:
        if record.exemplars and record.exemplars.levels != self.levels:
            raise ClassFileError(
                f"its examples were made from the features {record.exemplars.levels}, not {self.levels}"
            )
        return ClassState(self.image_encoder.whitening, record.exemplars)

    def add_class_negatives(self, states: Sequence[ClassState]) -> Sequence[ClassState]:
        return make_joint_states(tuple(states), self.options.joint_negatives)

    def make_pair_inputs(
        self,
        image: ImageFeatures,
        feature_stats: FeatureStatistics,
        codes: Tensor,
        example_counts: Tensor,
        size_priors: Tensor,
    ) -> PairInputs:
        """For codes [B, C, 3, D + 1], counts [P] and size priors [P, 8]."""
        log_sizes = torch.where(size_priors[:, 6:7] > 0, size_priors[:, :2].clamp(-1, 4), _DEFAULT_LOG_SIZE)
        summaries = summarize_classes(feature_stats, codes.flatten(0, 1), example_counts, size_priors)
        return PairInputs(image, compute_code_maps(image, feature_stats, codes), summaries, size_priors, log_sizes)

    def propose(self, pairs: PairInputs, code: ExemplarCode) -> DenseOutputs:
        """Return the proposal network's dense logits and boxes, in cells, for P pairs."""
        class_maps = compute_class_maps(pairs.image, pairs.code_maps, code, pairs.log_sizes)
        embeddings = self.class_encoder(pairs.summaries, code)
        return self.proposal_network(pairs.image, class_maps, embeddings, pairs.size_priors)

    def compute_heatmaps(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        class_inputs: ClassInputs | None = None,
    ) -> Tensor:
        logits = self.propose(*self._prepare_pairs(features, feature_stats, codes, class_inputs)).logits
        return logits.sigmoid().unflatten(0, codes.shape[:2])

    def losses(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        targets: Sequence[Instances],
        class_inputs: ClassInputs | None = None,
    ) -> dict[str, Tensor]:
        pair_targets = PairTargets.from_instances(targets, codes.shape[1], feature_stats.stride)
        return self.compute_pair_losses(
            *self._prepare_pairs(features, feature_stats, codes, class_inputs), pair_targets
        )

    def compute_pair_losses(self, pairs: PairInputs, code: ExemplarCode, targets: PairTargets) -> dict[str, Tensor]:
        """Return the losses of all stages by name, for P pairs."""
        dense = self.propose(pairs, code)
        rois, is_proposal = sample_rois(dense, targets, self.rois_per_pair)
        first = self.proposal_network.refine_boxes(pairs.image, dense, rois)
        second = self.box_network(pairs.image, dense, code, pairs.log_sizes, first)
        logits = self.score_network(pairs.image, pairs.code_maps, code, second)
        score_loss, quality_loss = compute_score_losses(second.boxes, logits, targets, is_proposal)
        return compute_dense_losses(dense, targets) | {
            "loss_presence": compute_presence_loss(self.presence_classifier(pairs.summaries, pairs.code_maps), targets),
            "loss_box_first": compute_box_loss(first, targets),
            "loss_box_second": compute_box_loss(second, targets),
            "loss_iou": 3 * compute_iou_loss(first, targets),
            "loss_score": 2 * score_loss,
            "loss_quality": 2 * quality_loss,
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
        image, inputs = self._encode_image(features), class_inputs or self._make_default_inputs(codes)
        min_presence = max(self.options.presence_thresh, threshold / self.options.score_bound)
        is_candidate = (
            self._estimate_presence(image, feature_stats, codes, inputs) >= min_presence - _PRESENCE_TOLERANCE
        )
        detections = [make_empty_detections(codes)]
        for label in is_candidate.nonzero()[:, 0].tolist():
            pair, code = self._prepare_class_pair(image, feature_stats, codes, inputs, label)
            if (presence := self.presence_classifier(pair.summaries, pair.code_maps).sigmoid()) >= min_presence:
                boxes, scores = self.detect_class(pair, code, presence, threshold)
                detections.append(
                    (boxes * feature_stats.stride, scores, torch.full_like(scores, label, dtype=torch.int64))
                )
        return sort_by_score(detections, image_size)

    def detect_class(
        self, pair: PairInputs, code: ExemplarCode, presence: Tensor, threshold: float, cell_mask: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The boxes [N, 4] in cells and scores [N] of one pair whose class has the probability `presence` [1].

        Each stage's score bounds all later ones, so what `threshold` skips could not have reached it, nor have
        suppressed a box that does. At least one box runs through every stage, which keeps this traceable.
        Only cells where `cell_mask` [H, W] is 1 propose boxes.
        """
        options, dense = self.options, self.propose(pair, code)

        def select(scores: Tensor, min_score: float) -> Tensor:
            return assume_nonempty((scores >= scores.max().clamp(max=min_score)).nonzero()[:, 0])

        boxes, bounds = dense.boxes.flatten(0, 2), (dense.logits[0].sigmoid() * cell_mask).flatten().clamp(min=1e-6)
        keep = select(bounds, options.proposal_thresh)
        boxes, bounds, _ = apply_box_voting(boxes[keep], bounds[keep], 0 * keep, options.proposal_nms_thresh)
        keep = select(bounds, threshold / options.score_bound)
        first = self.proposal_network.refine_boxes(pair.image, dense, boxes[None, keep])
        bounds = bounds[keep].minimum(first.iou_logits[0].sigmoid())
        keep = select(bounds, max(options.refined_thresh, threshold / options.score_bound))
        keep = keep[assume_nonempty(nms(first.boxes[0, keep], bounds[keep], options.refined_nms_thresh))]
        second = self.box_network(pair.image, dense, code, pair.log_sizes, first.map_tensors(lambda x: x[:, keep]))
        matches, qualities = self.score_network(pair.image, pair.code_maps, code, second)[0].sigmoid().unbind(1)
        scores = matches * (1 - options.quality_weight * (1 - qualities))
        scores = scores.minimum(options.score_bound * bounds[keep].minimum(presence))
        keep = nms(second.boxes[0], scores, options.nms_thresh)
        return second.boxes[0, keep], scores[keep]

    def predict_example_box(
        self, image: ImageFeatures, feature_stats: FeatureStatistics, codes: Tensor, inputs: ClassInputs, box: Tensor
    ) -> Tensor | None:
        """The detection [4] that best matches an example's `box` [4], for its class's codes [1, 3, D + 1], or None."""
        cell_mask = compute_box_coverage(box, image.maps.height, image.maps.width) > 0
        pair, code = self._prepare_class_pair(image, feature_stats, codes, inputs, 0)
        boxes, _ = self.detect_class(pair, code, box.new_ones(1), _MIN_EXAMPLE_SCORE, cell_mask)
        iou, index = compute_paired_iou(boxes, box).max(0)
        return boxes[index] if iou > _MIN_EXAMPLE_IOU else None

    def compute_presence_mask(
        self, features: Mapping[str, Tensor], feature_stats: FeatureStatistics, codes: Tensor, class_inputs: ClassInputs
    ) -> Tensor:
        image = self._encode_image(features)
        is_present = (
            self._estimate_presence(image, feature_stats, codes, class_inputs) >= self.options.tile_presence_thresh
        )
        mask = is_present.new_zeros(len(codes), image.maps.height, image.maps.width)
        for label in is_present.nonzero()[:, 0].tolist():
            logits = self.propose(*self._prepare_class_pair(image, feature_stats, codes, class_inputs, label)).logits
            mask[label] = logits[0].sigmoid() >= self.options.tile_center_thresh
        return mask

    def _prepare_class_pair(
        self, image: ImageFeatures, feature_stats: FeatureStatistics, codes: Tensor, inputs: ClassInputs, label: int
    ) -> tuple[PairInputs, ExemplarCode]:
        """For the class `label` of codes [C, 3, D + 1] alone, so that not even rounding depends on the others."""
        # Copies, since the rounding of a matrix product depends on its operands' alignment in memory.
        code, counts, priors = (
            each[label, None].clone() for each in (codes, inputs.example_counts, inputs.size_priors)
        )
        pair = self.make_pair_inputs(image, feature_stats, code[None], counts, priors)
        return pair, inputs.states[label].code.map_tensors(lambda values: values.to(codes.device))

    def _encode_image(self, features: Mapping[str, Tensor]) -> ImageFeatures:
        return self.image_encoder(ImageMaps.from_features(features))

    def _estimate_presence(
        self, image: ImageFeatures, feature_stats: FeatureStatistics, codes: Tensor, inputs: ClassInputs
    ) -> Tensor:
        """The probability [C] of each of codes [C, 3, D + 1]."""
        batches = (each.split(_PRESENCE_BATCH_SIZE) for each in (codes, inputs.example_counts, inputs.size_priors))
        probabilities = [codes.new_zeros(0)]
        for batch, counts, priors in zip(*batches, strict=True) if len(codes) else ():
            pairs = self.make_pair_inputs(image, feature_stats, batch[None], counts, priors)
            probabilities.append(self.presence_classifier(pairs.summaries, pairs.code_maps).sigmoid())
        return torch.cat(probabilities)

    def _prepare_pairs(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        class_inputs: ClassInputs | None,
    ) -> tuple[PairInputs, ExemplarCode]:
        inputs = class_inputs or self._make_default_inputs(codes.flatten(0, 1))
        image = self._encode_image(features)
        pairs = self.make_pair_inputs(image, feature_stats, codes, inputs.example_counts, inputs.size_priors)
        return pairs, solve_states(inputs.states)

    def _make_default_inputs(self, codes: Tensor) -> ClassInputs:
        """For codes [C, 3, D + 1] of which nothing else is known."""
        states = [ClassState(self.image_encoder.whitening, None)] * len(codes)
        return ClassInputs(states, codes.new_ones(len(codes)), codes.new_zeros(len(codes), SIZE_PRIOR_DIM))
