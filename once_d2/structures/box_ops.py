"""Boxes and grids as tensors. A box is x0, y0, x1, y1; the center of cell (row, column) is (column + ½, row + ½)."""

from itertools import chain

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_iou, nms

_VOTING_IOU = 0.6
_VOTING_BATCH_SIZE = 256  # Bounds memory.
_CLUSTER_BATCH_SIZE = 512


def get_cell_centers(height: int, width: int, device: torch.device) -> Tensor:
    """Return the x, y centers [H * W, 2] of a grid's cells, in row-major order."""
    rows, columns = torch.arange(height, device=device), torch.arange(width, device=device)
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], -1).flatten(0, 1) + 0.5


def compute_area(boxes: Tensor) -> Tensor:
    """Return the areas [...] of boxes [..., 4]; 0 for an inverted box."""
    sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)
    return sides[..., 0] * sides[..., 1]  # The gradient of `prod` synchronizes a GPU.


def compute_object_sizes(boxes: Tensor) -> Tensor:
    """The side [...] of a square as large as each of boxes [..., 4], but at least half its length."""
    return torch.maximum(compute_area(boxes).sqrt(), (boxes[..., 2:] - boxes[..., :2]).amax(-1) / 2)


def compute_paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the elementwise IoU [...] of boxes `a` and `b` [..., 4], with broadcasting."""
    intersection = compute_area(
        torch.cat([torch.maximum(a[..., :2], b[..., :2]), torch.minimum(a[..., 2:], b[..., 2:])], -1)
    )
    return intersection / (compute_area(a) + compute_area(b) - intersection).clamp(min=1e-9)


def nms_within_classes(boxes: Tensor, scores: Tensor, classes: Tensor, nms_thresh: float) -> Tensor:
    """The indices of the boxes [N, 4] that NMS keeps within each class, by descending score."""
    if torch.compiler.is_exporting():  # ONNX has no NMS in fp64, and `batched_nms` branches on N.
        return nms(boxes + classes[:, None] * (boxes.max() + 1), scores, nms_thresh)
    # Classes are kept apart by shifting their boxes, and in fp32 that would around them by an amount that varies.
    keep = batched_nms(boxes.double(), scores.double(), classes, nms_thresh).sort().values
    return keep[scores[keep].argsort(descending=True, stable=True)]


def cluster_boxes(boxes: Tensor, iou_thresh: float) -> Tensor:
    """Greedy NMS on boxes [N, 4] in priority order. Returns [N]: the index of the box that suppresses each, or its own.

    A spatial index replaces the N x N comparisons of plain NMS, so the time is about linear in N.
    """
    device, boxes, box_count = boxes.device, boxes.cpu(), len(boxes)
    cluster_indices = torch.full((box_count,), box_count)  # box_count means unassigned.
    tree = KDTree(boxes.numpy())
    for batch in torch.arange(box_count).split(_CLUSTER_BATCH_SIZE):
        batch = batch[cluster_indices[batch] == box_count]
        if not len(batch):
            continue
        kept = batch[nms(boxes[batch], -batch.to(boxes.dtype), iou_thresh)]
        # If the IoU exceeds t, no coordinate differs by more than (1 / t - 1) times the longer side.
        radii = (1 / iou_thresh - 1) * (boxes[kept, 2:] - boxes[kept, :2]).amax(1)
        neighbors = tree.query_ball_point(boxes[kept].numpy(), radii.numpy(), p=np.inf)
        sources = kept.repeat_interleave(torch.tensor([len(each) for each in neighbors]))
        targets = torch.from_numpy(np.fromiter(chain.from_iterable(neighbors), np.int64))
        is_match = compute_paired_iou(boxes[sources], boxes[targets]) > iou_thresh
        cluster_indices.scatter_reduce_(0, targets[is_match], sources[is_match], "amin")
        cluster_indices[batch] = torch.minimum(cluster_indices[batch], batch)  # An empty box does not match itself.
    return cluster_indices.to(device)


def rank_within_classes(classes: Tensor) -> Tensor:
    """[N]: how many earlier entries of `classes` [N] have the same value."""
    sorted_classes, order = classes.sort(stable=True)
    ranks = torch.arange(len(classes), device=classes.device) - torch.searchsorted(sorted_classes, sorted_classes)
    return ranks[order.argsort()]


def apply_box_voting(
    boxes: Tensor, scores: Tensor, classes: Tensor, nms_thresh: float, sharpness: int = 4
) -> tuple[Tensor, Tensor, Tensor]:
    """`nms_within_classes`, with each kept box replaced by the mean of the overlapping boxes of its class.

    A box's weight is its score to the power `sharpness`. Returns the boxes [M, 4], scores [M] and classes [M].
    """

    def average_boxes(indices: Tensor) -> Tensor:
        is_voter = (box_iou(boxes[indices], boxes) >= _VOTING_IOU) & (classes[indices, None] == classes)
        weights = is_voter * scores.double() ** sharpness
        return (weights @ boxes.double() / weights.sum(1, keepdim=True)).float()

    keep = nms_within_classes(boxes, scores, classes, nms_thresh)
    batches = [keep] if torch.compiler.is_exporting() else keep.split(_VOTING_BATCH_SIZE)
    return torch.cat([average_boxes(batch) for batch in batches]), scores[keep], classes[keep]


def find_subpixel_peaks(maps: Tensor) -> Tensor:
    """The column and row [N, 2] of the highest point of each of maps [N, H, W], by a parabola along each axis."""
    count, _, width = maps.shape
    best, map_indices = maps.flatten(1).argmax(1), torch.arange(count, device=maps.device)
    rows, columns, padded = best // width, best % width, F.pad(maps, (1, 1, 1, 1), value=torch.nan)
    before = torch.stack([padded[map_indices, rows + 1, columns], padded[map_indices, rows, columns + 1]], 1)
    after = torch.stack([padded[map_indices, rows + 1, columns + 2], padded[map_indices, rows + 2, columns + 1]], 1)
    shifts = (before - after) / (2 * (before + after - 2 * maps[map_indices, rows, columns, None]))
    return torch.stack([columns, rows], 1) + shifts.nan_to_num(0, 0, 0)
