"""Targets, RoI sampling and losses. No shape depends on the data, so a GPU needs no host synchronization."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from once_d2.codes.resampling import compute_log_sizes
from once_d2.structures.box_ops import compute_area, compute_paired_iou

from .proposal_network import DenseOutputs, Proposals, clip_boxes
from .roi_networks import BoxOutputs

_MIN_GAUSSIAN = 0.05  # Positions further from every center are background.
_MIN_REFINABLE_IOU = 0.3
_CANDIDATE_COUNT = 192  # The cells that RoIs are sampled from.
_NMS_ITERATIONS = 6
_JITTERED_FRACTION = 0.2  # Of the RoIs.


@dataclass(frozen=True)
class PairTargets:
    boxes: Tensor  # [P, G, 4] in cells; padding is all 0
    is_ignored: Tensor  # [P, G]: neither an object nor background

    @classmethod
    def from_instances(cls, targets: Sequence[Instances], class_count: int, stride: int) -> Self:
        """From each image's `gt_boxes` in pixels, `gt_classes` and optional `gt_ignore`."""
        rows = []
        for target in targets:
            ignored = target.gt_ignore if target.has("gt_ignore") else target.gt_classes < 0
            table = torch.cat([target.gt_boxes.tensor / stride, ignored[:, None]], 1)
            rows += [F.pad(table[target.gt_classes == label], (0, 0, 0, 1)) for label in range(class_count)]
        padded = pad_sequence(rows, batch_first=True)
        return cls(padded[..., :4], padded[..., 4] > 0)

    @property
    def is_object(self) -> Tensor:
        """[P, G]"""
        return (self.boxes[..., 2] > 0) & ~self.is_ignored

    def match_boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For boxes [P, R, 4]: the best IoU [P, R], its target [P, R, 4], and 0.0 where that is ignored, else 1.0."""
        ious, indices = compute_paired_iou(boxes[:, :, None], self.boxes[:, None]).max(2)
        is_ignored = self.is_ignored.gather(1, indices) & (ious > _MIN_REFINABLE_IOU)
        return ious, self.boxes.take_along_dim(indices[..., None], 1), (~is_ignored).float()

    def compute_pair_weights(self, exponent: float, max_count: int) -> Tensor:
        """[P, 1]: falls with the number of objects, so that dense images do not dominate a batch."""
        return (self.is_object.sum(1, keepdim=True).clamp(2, max_count) / 2) ** -exponent


def compute_presence_loss(logits: Tensor, targets: PairTargets) -> Tensor:
    """Return the cross-entropy of logits [P] against whether each pair has any box."""
    return F.binary_cross_entropy_with_logits(logits, (targets.boxes[..., 2] > 0).any(1).float())


def compute_dense_losses(dense: DenseOutputs, targets: PairTargets) -> dict[str, Tensor]:
    """Quality focal loss against √Gaussian x IoU, and GIoU loss weighted by the Gaussian."""
    sizes, centers = (
        targets.boxes[..., 2:] - targets.boxes[..., :2],
        (targets.boxes[..., 2:] + targets.boxes[..., :2]) / 2,
    )
    profiles, coverages = [], []
    for axis, length in enumerate((dense.logits.shape[2], dense.logits.shape[1])):
        points = torch.arange(length, device=sizes.device) + 0.5
        distances = ((points - centers[..., axis, None]) / (sizes[..., axis, None] / 5).clamp(min=0.4)).square()
        profiles.append((-0.5 * (distances - distances.amin(-1, keepdim=True))).exp() * (sizes[..., :1] > 0))
        coverages.append(((points - centers[..., axis, None]).abs() <= sizes[..., axis, None] / 2).float())
    gaussians, indices = (profiles[1][..., None] * profiles[0][..., None, :]).flatten(2).max(1)
    masses = (profiles[0].sum(-1) * profiles[1].sum(-1)).clamp(min=1).gather(1, indices)
    matched = targets.boxes.take_along_dim(indices[..., None], 1)
    boxes, logits, is_near = dense.boxes.flatten(1, 2), dense.logits.flatten(1), gaussians > _MIN_GAUSSIAN
    pair_weights = targets.compute_pair_weights(0.8, 1000)
    is_covered = ((coverages[1] * targets.is_ignored[..., None]).mT @ coverages[0]).flatten(1) > 0
    weights = pair_weights * ~torch.where(is_near, targets.is_ignored.gather(1, indices), is_covered)
    weights = weights / (pair_weights * targets.is_object).sum().clamp(min=1)

    quality = is_near * gaussians.sqrt() * compute_paired_iou(boxes.detach(), matched)
    focal = (
        F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality).square()
    )
    focal = focal * torch.where(is_near, (masses / 2).clamp(min=1) ** -0.7, 1)
    box_losses = _compute_giou_losses(boxes, matched) * gaussians * is_near / masses
    return {"loss_center": 2 * (focal * weights).sum(), "loss_proposal_box": 3 * (box_losses * weights).sum()}


@torch.no_grad()
def sample_rois(dense: DenseOutputs, targets: PairTargets, count: int) -> tuple[Tensor, Tensor]:
    """Boxes [P, count, 4], and whether each [count] is a proposal rather than a jittered target."""
    jittered_count = round(_JITTERED_FRACTION * count)
    logits, indices = dense.logits.flatten(1).topk(min(_CANDIDATE_COUNT, dense.logits[0].numel()))
    boxes = dense.boxes.flatten(1, 2).take_along_dim(indices[..., None], 1)
    # `apply_box_voting`, with fixed shapes. The iteration converges to greedy NMS.
    ious = compute_paired_iou(boxes[:, :, None], boxes[:, None])
    boxes = F.normalize((ious >= 0.6) * (4 * F.logsigmoid(logits).clamp(min=-15)).exp()[:, None], 1, 2, 1e-30) @ boxes
    overlaps, is_kept = (ious > 0.5).float().triu(1), torch.ones_like(logits)
    for _ in range(_NMS_ITERATIONS):
        is_kept = ((is_kept[:, None] @ overlaps)[:, 0] == 0).float()
    indices = (logits + 20 * is_kept + torch.randn_like(logits)).topk(count)[1]
    boxes = boxes.take_along_dim(indices[..., None], 1)

    noise = torch.rand(len(boxes), jittered_count, targets.boxes.shape[1], device=boxes.device)
    indices = (noise * targets.is_object[:, None]).argmax(2)
    jittered = targets.boxes.take_along_dim(indices[..., None], 1)
    deviations = 0.2 * torch.rand_like(jittered[..., :1]) * compute_log_sizes(jittered).exp().repeat(1, 1, 2)
    jittered = clip_boxes(jittered + deviations * torch.randn_like(jittered), *dense.logits.shape[1:])
    proposal_count = count - jittered_count
    jittered = torch.where(targets.is_object.any(1)[:, None, None], jittered, boxes[:, proposal_count:])
    is_proposal = torch.arange(count, device=boxes.device) < proposal_count
    return torch.cat([boxes[:, :proposal_count], jittered], 1), is_proposal


def compute_box_loss(outputs: BoxOutputs | Proposals, targets: PairTargets) -> Tensor:
    """GIoU, plus the root of the edge error, whose gradient stays large for boxes that are nearly right."""
    ious, matched, is_counted = targets.match_boxes(outputs.inputs)
    weights = (ious > _MIN_REFINABLE_IOU) * is_counted * targets.compute_pair_weights(0.7, ious.shape[1])
    errors = ((outputs.boxes - matched).abs() / compute_log_sizes(matched).exp().repeat(1, 1, 2)).clamp(max=2)
    losses = _compute_giou_losses(outputs.boxes, matched) + (errors + 0.02).sqrt().mean(-1)
    return 2 * (losses * weights).sum() / weights.sum().clamp(min=1)


def compute_iou_loss(proposals: Proposals, targets: PairTargets) -> Tensor:
    """Return the cross-entropy of the predicted IoU against the refined boxes' true one."""
    ious, _, is_counted = targets.match_boxes(proposals.boxes.detach())
    return (F.binary_cross_entropy_with_logits(proposals.iou_logits, ious, reduction="none") * is_counted).mean()


def compute_score_losses(
    boxes: Tensor, logits: Tensor, targets: PairTargets, is_proposal: Tensor
) -> tuple[Tensor, Tensor]:
    """Cross-entropy for refined boxes [P, R, 4] and `ScoreNetwork`'s logits [P, R, 2], one loss for each output.

    Positives and negatives weigh the same, which keeps the score calibrated.
    """
    ious, _, is_counted = targets.match_boxes(boxes.detach())
    is_match = ((ious - 0.4) / 0.2).clamp(0, 1)
    weights = is_counted * torch.where(is_proposal, 1, 0.1) * targets.compute_pair_weights(0.4, ious.shape[1])
    weights = weights / (is_match * weights).sum().clamp(min=1)
    expected = torch.stack([is_match, (2 * ious - 1).clamp(min=0)], -1)
    losses = F.binary_cross_entropy_with_logits(logits, expected, reduction="none")
    return (losses[..., 0] * weights).sum(), (losses[..., 1] * is_match * weights).sum()


def _compute_giou_losses(boxes: Tensor, targets: Tensor) -> Tensor:
    """Elementwise for [..., 4]. fvcore's `giou_loss` asserts on its input and indexes by mask, which synchronizes."""
    low, high = torch.minimum(boxes[..., :2], targets[..., :2]), torch.maximum(boxes[..., 2:], targets[..., 2:])
    ious = compute_paired_iou(boxes, targets)
    unions = (compute_area(boxes) + compute_area(targets)) / (1 + ious)
    return 2 - ious - unions / compute_area(torch.cat([low, high], -1)).clamp(min=1e-6)
