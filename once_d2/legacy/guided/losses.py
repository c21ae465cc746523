"""Targets and losses of the guided head's two stages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from detectron2.structures import Instances
from fvcore.nn import giou_loss
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from once_d2.modeling.heads.localization.size_features import compute_size_confidence
from once_d2.structures.box_ops import compute_object_sizes, compute_paired_iou
from once_d2.structures.targets import compute_box_weights, compute_gaussians

_RELATIVE_SIGMA = 0.2  # Of a box's Gaussian, in box sizes.
_MIN_SIGMA = 0.4  # In cells, so that the smallest box still has a positive cell.
_MIN_WEIGHT = 0.05  # Cells further out in the Gaussian are background.
_MIN_REFINABLE_IOU = 0.25
_MIN_SUPERVISED_IOU = 0.05  # A box below this may be on an unlabeled object, so it has no loss.
_MAX_BOX_COUNT = 10  # An image with more boxes weighs no more than one with this many.
_MAX_JITTER = 0.25  # Standard deviation of an edge, in box sizes.
_ERRORS = (0.05, 0.7)  # The range of a sampled prior's stated standard deviation of log size.
_OUTLIER_PROB, _OUTLIER_ERROR = 0.15, 0.7  # Unstated errors, so that a prior never overrides appearance.


@dataclass(frozen=True)
class GroundTruth:
    """A batch's ground-truth boxes, padded to G an image."""

    boxes: Tensor  # [B, G, 4]
    classes: Tensor  # [B, G]; -1 for padding

    @classmethod
    def from_instances(cls, targets: Sequence[Instances], stride: int) -> Self:
        # One row of padding each, so that G is at least 1 even when no image has a box.
        boxes = [F.pad(target.gt_boxes.tensor / stride, (0, 0, 0, 1)) for target in targets]
        classes = [F.pad(target.gt_classes, (0, 1), value=-1) for target in targets]
        return cls(pad_sequence(boxes, batch_first=True), pad_sequence(classes, batch_first=True, padding_value=-1))

    def select(self, indices: Tensor) -> Tensor:
        """The boxes [B, ..., 4] at indices [B, ...] into G."""
        return self.boxes.take_along_dim(indices.flatten(1)[..., None], 1).view(*indices.shape, 4)

    def compute_weights(self) -> Tensor:
        """Return weights [B, G], which are lower for boxes of about one cell and for those in crowded images."""
        fraction = (_MAX_BOX_COUNT / (self.classes >= 0).sum(1, keepdim=True)).clamp(max=1)
        return fraction * compute_box_weights(self.boxes, full_weight_side=1.5, min_weight=0)


def sample_size_priors(ground_truth: GroundTruth, num_classes: int, probability: float) -> Tensor:
    """Return training priors [B, C, 2]: the ground-truth sizes with noise, and a nonzero confidence with `probability`.

    An absent class gets a size too, or the prior would leak which classes are present.
    """
    of_class = ground_truth.classes[:, None] == torch.arange(num_classes, device=ground_truth.classes.device)[:, None]
    present = of_class.any(2)
    if not probability or not present.any():
        return ground_truth.boxes.new_zeros(*present.shape, 2)
    logs = compute_object_sizes(ground_truth.boxes.flatten(0, 1)).clamp(min=0.1).log().view(len(of_class), 1, -1)
    weights = F.normalize(of_class.float(), p=1, dim=2)
    means = (weights * logs).sum(2)
    variances = (weights * (logs - means[..., None]).square()).sum(2)
    source_indices = torch.multinomial(present.flatten().float(), present.numel(), replacement=True).view_as(present)
    means, variances = (values.where(present, values.flatten()[source_indices]) for values in (means, variances))

    errors = torch.empty_like(means).uniform_(*map(math.log, _ERRORS)).exp()
    actual_errors = errors + _OUTLIER_ERROR * (torch.rand_like(means) < _OUTLIER_PROB)
    confidences = compute_size_confidence(variances + errors.square()) * (torch.rand_like(means) < probability)
    return torch.stack([means + actual_errors * torch.randn_like(means), confidences], 2)


def compute_proposal_losses(
    logits: Tensor, boxes: Tensor, ground_truth: GroundTruth, height: int, width: int, ignore_mask: Tensor | None
) -> dict[str, Tensor]:
    """For logits [B, C, H * W] and boxes [B, C, H * W, 4]. A cell learns the box whose Gaussian is highest."""
    centers, sizes = box_convert(ground_truth.boxes, "xyxy", "cxcywh").split(2, -1)
    gaussians = compute_gaussians(
        centers, (_RELATIVE_SIGMA * sizes).clamp(min=_MIN_SIGMA), height, width
    )  # [B, G, H * W]
    gaussians = gaussians * (gaussians >= _MIN_WEIGHT)

    is_of_class = ground_truth.classes[:, None] == torch.arange(logits.shape[1], device=logits.device)[:, None]
    centerness, gt_indices = (gaussians[:, None] * is_of_class[..., None]).max(2)  # [B, C, H * W]
    positive = centerness > 0
    predicted, matched_boxes = boxes[positive], ground_truth.select(gt_indices)[positive]
    # Every box weighs about the same, however many cells it has.
    weights = (
        centerness
        * (ground_truth.compute_weights() / gaussians.sum(-1)).gather(1, gt_indices.flatten(1)).view_as(gt_indices)
    )[positive]

    quality = centerness.masked_scatter(
        positive, centerness[positive].sqrt() * compute_paired_iou(predicted.detach(), matched_boxes)
    )
    focal = (
        F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality).square()
    )
    if ignore_mask is not None:
        focal = focal * (positive | ~ignore_mask)
    return {
        "loss_locator_score": 2 * focal.sum() / centerness.sum().clamp(min=1),
        "loss_locator_box": 2 * _compute_weighted_mean(giou_loss(predicted, matched_boxes), weights),
    }


def sample_refinement_boxes(
    logits: Tensor, boxes: Tensor, ground_truth: GroundTruth, count: int
) -> tuple[Tensor, Tensor]:
    """Return boxes [B, count, 4] and classes [B, count]: half proposals, half jittered ground-truth boxes."""
    cells = torch.multinomial(logits.flatten(1).sigmoid().square() + 1e-12, count // 2, replacement=True)
    proposed = boxes.flatten(1, 2).take_along_dim(cells[..., None], 1)

    gt_indices = torch.multinomial(ground_truth.compute_weights() + 1e-12, count - count // 2, replacement=True)
    gt_boxes = ground_truth.select(gt_indices)
    sizes = (gt_boxes[..., 2:] - gt_boxes[..., :2]).tile(2)
    noise = torch.randn_like(gt_boxes) * torch.rand_like(gt_boxes[..., :1]) * _MAX_JITTER
    jittered = gt_boxes + sizes * noise.clamp(-0.45, 0.45)
    classes = torch.cat([cells // logits.shape[2], ground_truth.classes.gather(1, gt_indices).clamp(min=0)], 1)
    return torch.cat([proposed, jittered], 1), classes


def compute_refinement_losses(
    before: Tensor, after: Tensor, logits: Tensor, classes: Tensor, ground_truth: GroundTruth
) -> dict[str, Tensor]:
    """For boxes [B, N, 4] before and after correction, the logits [B, N] of their IoU, and their classes [B, N]."""
    overlaps = compute_paired_iou(before[:, :, None], ground_truth.boxes[:, None]) * (
        classes[..., None] == ground_truth.classes[:, None]
    )
    overlap, nearest = overlaps.max(-1)
    matched_boxes = ground_truth.select(nearest)
    refinable = overlap >= _MIN_REFINABLE_IOU
    weights = ground_truth.compute_weights().gather(1, nearest)[refinable]
    ious = compute_paired_iou(after.detach(), matched_boxes)
    errors = F.binary_cross_entropy_with_logits(logits, ious, reduction="none")
    return {
        "loss_refiner_box": 4 * _compute_weighted_mean(giou_loss(after[refinable], matched_boxes[refinable]), weights),
        "loss_refiner_iou": 2 * _compute_weighted_mean(errors, (overlap > _MIN_SUPERVISED_IOU).float()),
    }


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-6)
