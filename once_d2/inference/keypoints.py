"""Locating a class's keypoints on one instance, with one pass of the backbone."""

import math
from collections.abc import Mapping

import torch
from detectron2.structures import Instances
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from once_d2.codes.class_store import ClassParameters
from once_d2.codes.keypoints import KeypointCodes
from once_d2.modeling import ONCE
from once_d2.structures.box_ops import find_subpixel_peaks, get_cell_centers
from once_d2.structures.keypoints import KeypointPrediction
from once_d2.structures.tiles import make_instance_tile

_RESPONSE_SCALE = 5.0  # The logit of a response of 1.
_OUTLIER_DENSITY = 0.02  # Per box area: the uniform part of the prior over a keypoint's offset.
_MAX_OFFSET = 0.55  # In box sides, from its center.
_FLIP_ODDS = 0.3  # That an instance is mirrored relative to the examples.
_FLIP_LOGIT_SCALE = 0.3  # Below 1, since the keypoints' likelihoods of a flip are correlated.
# The decoding kernel, in the box's longer side: a disk's radius and edge width, and a narrow Gaussian's sigma.
_TOLERANCE, _SOFTNESS, _PEAK_SIGMA = 0.2, 0.01, 0.06
_PEAK_WEIGHT = 0.2


def extract_instance_cells(model: ONCE, *tiles: Tensor) -> Tensor:
    """uint8 [3, h, w] each, to unit cells [B, H, W, D]."""
    return F.normalize(model.code_space.get_cells(model.extract_features(*tiles)).float(), dim=-1)


@torch.no_grad()
def locate_keypoints(model: ONCE, codes: KeypointCodes, image: Image.Image, box: Tensor) -> KeypointPrediction:
    """Return the keypoints, on the CPU, of the instance in `box` [4]. Both are in pixels of `image`."""
    tile = make_instance_tile(box.tolist(), model.backbone.size_divisibility)
    cells = extract_instance_cells(model, tile.crop(image))[0]
    height, width = cells.shape[:2]
    filters = codes.filters.to(cells.device)
    responses = (filters[:, :-1] @ cells.flatten(0, 1).T + filters[:, -1:]).cpu()
    origin, step = tile.get_grid_geometry(height, width, box)
    center, sides = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
    offsets = origin + step * (get_cell_centers(height, width, box.device) - 0.5) - center
    heatmaps = _compute_posteriors(responses, offsets / sides.maximum(step), codes).unflatten(1, (height, width))

    # Maximize the probability of being within the tolerance. With two close peaks, that can be between them.
    distances = _compute_kernel_distances(step / sides.max())
    kernel = ((_TOLERANCE - distances) / _SOFTNESS).sigmoid() + _PEAK_WEIGHT * (
        -0.5 * (distances / _PEAK_SIGMA) ** 2
    ).exp()
    expected = F.conv2d(heatmaps[:, None], kernel[None, None], padding="same")[:, 0]
    confidence = expected.amax((1, 2)) / kernel.max() * (heatmaps.flatten(1) * responses).sum(1).clamp(0, 1)
    points = torch.cat([origin + step * find_subpixel_peaks(expected), confidence.clamp(0, 1).sqrt()[:, None]], 1)
    points[~codes.is_annotated] = F.pad(center, (0, 1))
    return KeypointPrediction(points, heatmaps, tile)


def add_keypoints(
    model: ONCE, classes: Mapping[str, ClassParameters], image: Image.Image, detections: Instances
) -> Instances:
    """If any class has keypoints, set `pred_keypoints` [N, max points, 3], with zeros where a class has fewer."""
    if keypoint_codes := {name: each.keypoint_codes for name, each in classes.items() if each.keypoint_codes}:
        names = list(classes)
        detections.pred_keypoints = torch.zeros(
            len(detections), max(len(codes.is_annotated) for codes in keypoint_codes.values()), 3
        )
        for keypoints, box, label in zip(
            detections.pred_keypoints, detections.pred_boxes, detections.pred_classes, strict=True
        ):
            if codes := keypoint_codes.get(names[label]):
                keypoints[: len(codes.is_annotated)] = locate_keypoints(model, codes, image, box).points
    return detections


def _compute_posteriors(responses: Tensor, offsets: Tensor, codes: KeypointCodes) -> Tensor:
    """Return probabilities [P, N], from responses [P, N] of the cells at `offsets` [N, 2]."""
    mean_offsets = torch.stack([codes.offsets, codes.offsets * torch.tensor([-1, 1])])
    exponents = ((offsets - mean_offsets[:, :, None]).square() / codes.variances[:, None]).sum(-1)
    log_densities = -0.5 * (exponents + codes.variances.log().sum(1, keepdim=True)) - math.log(2 * math.pi)
    logits = log_densities.logaddexp(torch.tensor(math.log(_OUTLIER_DENSITY))) + _RESPONSE_SCALE * responses
    logits = logits - 30 * (offsets.abs().amax(1) > _MAX_OFFSET)
    flip_logits = _FLIP_LOGIT_SCALE * logits.logsumexp(2).sum(1) + torch.tensor([0, math.log(_FLIP_ODDS)])
    return (flip_logits.softmax(0)[:, None, None] * logits.softmax(2)).sum(0)


def _compute_kernel_distances(step: Tensor) -> Tensor:
    """[h, w] from the middle cell, out to just past the tolerance, for cells that are `step` [2] apart."""
    xs, ys = (side * torch.arange(-(n := int(1.6 * _TOLERANCE / side)), n + 1) for side in step.tolist())
    return torch.hypot(xs, ys[:, None])
