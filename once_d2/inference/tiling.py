"""Detection in a whole image, and in enlarged tiles for the classes whose objects are small."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from once_d2.codes.sizes import get_mean_size
from once_d2.codes.space import compute_box_coverage
from once_d2.modeling import ONCE
from once_d2.modeling.class_batch import ClassBatch, detect_in_tile, get_whole_tile
from once_d2.modeling.heads.base import Detections, cat_detections
from once_d2.structures.box_ops import cluster_boxes, compute_object_sizes
from once_d2.structures.tiles import ScalePolicy, Tile, make_tiles
from once_d2.utils.progress import show_progress

_EDGE_CELLS = 0.5  # A box this close to a tile's inner edge may be truncated. The adjacent tile has the whole object.
_NMS_THRESH = 0.5  # Between views.
_MIN_VISIBLE_CELLS = 1.0  # Smaller objects may give no response in the whole image, so none of their tiles is skipped.


def detect_with_tiles(
    model: ONCE,
    policy: ScalePolicy,
    inputs: Mapping[str, Any],
    features: Mapping[str, Tensor],
    batch: ClassBatch,
    threshold: float,
) -> Detections:
    """For one `InputMapper` output and the features [1, D, H, W] of its "image". Boxes are in the original's pixels."""
    whole = get_whole_tile(inputs)
    detections = detect_in_tile(model, whole, features, batch, threshold, whole.side)
    if not (labels_by_tile := _select_tiles(model, policy, features, batch, whole)):
        return detections
    boxes, _, classes = detections
    from_tiles = [
        _detect_in_crop(model, inputs["original"], tile, batch, labels, threshold)
        for tile, labels in show_progress(labels_by_tile.items(), "Searching", "tile")
    ]
    is_tiled = torch.isin(classes, torch.cat(list(labels_by_tile.values())))
    # Inside a class's tiles, its small boxes from the whole image are less accurate.
    is_small = compute_object_sizes(boxes) < policy.zoom_below * whole.get_scale(model.code_space.stride)
    is_superseded = is_small & _is_within_tiles(boxes, classes, labels_by_tile)
    candidates = cat_detections([_select_rows(detections, is_tiled & ~is_superseded), *from_tiles])
    keep = _suppress_duplicates(*candidates)
    return cat_detections([_select_rows(detections, ~is_tiled), _select_rows(candidates, keep)])


def _suppress_duplicates(boxes: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
    """The indices of the boxes [N, 4] that NMS keeps within each class, in about linear time."""
    order, kept = scores.argsort(descending=True, stable=True), [classes[:0]]
    for label in classes.unique().tolist():
        indices = order[classes[order] == label]
        kept.append(indices[cluster_boxes(boxes[indices], _NMS_THRESH).unique()])
    return torch.cat(kept)


def _select_rows(detections: Detections, index: Tensor) -> Detections:
    return detections[0][index], detections[1][index], detections[2][index]


def _select_tiles(
    model: ONCE, policy: ScalePolicy, features: Mapping[str, Tensor], batch: ClassBatch, whole: Tile
) -> dict[Tile, Tensor]:
    """The class indices to detect in each tile. A class that is visible in the whole image must respond there."""
    stride, (width, height) = model.code_space.stride, map(int, whole.box[2:])
    whole_scale, sizes, labels_by_scale = (
        whole.get_scale(stride),
        get_mean_size(batch.size_sums).tolist(),
        defaultdict(list),
    )
    for label, (size, count) in enumerate(zip(sizes, batch.example_counts.tolist(), strict=True)):
        if scale := policy.select_scale(size, whole_scale, height, width, count):
            labels_by_scale[scale].append(label)
    if not labels_by_scale:
        return {}
    codes = batch.codes
    tiled = torch.tensor([label for labels in labels_by_scale.values() for label in labels], device=codes.device)
    class_inputs = batch[tiled].make_inputs(whole_scale, None)
    presence = model.head.compute_presence_mask(features, model.code_space, codes[tiled], class_inputs)
    presence[codes.new_tensor(sizes)[tiled] < _MIN_VISIBLE_CELLS * whole_scale] = True
    labels_by_tile: dict[Tile, Tensor] = {}
    counts = [len(labels) for labels in labels_by_scale.values()]
    for scale, labels, masks in zip(labels_by_scale, tiled.split(counts), presence.split(counts), strict=True):
        for tile in make_tiles(height, width, scale, stride):
            covered = (
                compute_box_coverage(whole.from_image(codes.new_tensor([tile.box]))[0] / stride, *masks.shape[1:]) > 0
            )
            if (is_present := masks[:, covered].any(1)).any():
                labels_by_tile[tile] = torch.cat([labels_by_tile.get(tile, labels[:0]), labels[is_present]])
    return labels_by_tile


def _is_within_tiles(boxes: Tensor, classes: Tensor, labels_by_tile: Mapping[Tile, Tensor]) -> Tensor:
    """[N]: whether the center of each of boxes [N, 4] is in one of its class's tiles."""
    centers, is_within = (boxes[:, :2] + boxes[:, 2:]) / 2, torch.zeros_like(classes, dtype=torch.bool)
    for tile, labels in labels_by_tile.items():
        low, high = boxes.new_tensor(tile.box).view(2, 2)
        is_within |= ((centers >= low) & (centers <= high)).all(1) & torch.isin(classes, labels)
    return is_within


def _detect_in_crop(
    model: ONCE, image: Image.Image, tile: Tile, batch: ClassBatch, labels: Tensor, threshold: float
) -> Detections:
    features = model.extract_features(tile.crop(image))
    # The tile's scale was chosen for objects of the examples' size in pixels, whatever the image's size.
    boxes, scores, classes = detect_in_tile(model, tile, features, batch[labels], threshold, None)
    edges = boxes.new_tensor(tile.box)
    is_inner = (edges - boxes.new_tensor((0, 0, *image.size))).abs() > 1
    keep = ~(((boxes - edges).abs() < _EDGE_CELLS * tile.get_scale(model.code_space.stride)) & is_inner).any(1)
    return boxes[keep], scores[keep], labels[classes[keep]]
