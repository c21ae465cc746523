"""Descriptors of boxes, for examples and candidate detections alike. They depend on the frozen backbone only.

Boxes are x0, y0, x1, y1 in cells. Shapes: B images; R boxes an image; L backbone levels; N = H * W cells; D channels.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from once_d2.utils.precision import disable_autocast
from once_d2.utils.tensor_fields import TensorFields

from .resampling import compute_bin_weights, compute_log_sizes, scale_boxes
from .space import compute_box_coverage

PIXELS = "pixels"  # The key, beside the backbone's outputs, of its input as RGB from 0 to 1 [B, 3, h, w].

# These values define the class file format.
PART_COUNT = 10  # A 3x3 grid in row-major order, then the box together with its surround.
REGION_SCALE = 1.5  # A layout covers the box enlarged by this factor.
LAYOUT_SIZE = 12
LAYOUT_INTERIOR = slice(2, 10)  # The rows and columns of a layout that lie inside the box.
PIXEL_LAYOUT_COUNT = 3  # Horizontal gradient energy, vertical gradient energy, and color distance from the surround.
CONTEXT_CLUSTERS = 16
_SURROUND_SCALE = 1.8
_CROP_SIZE = 4 * LAYOUT_SIZE
_CLUSTER_TEMPERATURE = 0.05


@dataclass(frozen=True)
class ImageMaps:
    pixels: Tensor  # [B, 3, h, w], RGB from 0 to 1
    cells: Tensor  # [B, L, N, D], unit length
    centered: Tensor  # [B, L, N, D], unit length after subtracting the image's mean cell
    height: int  # H
    width: int  # W

    @classmethod
    @disable_autocast
    def from_features(cls, features: Mapping[str, Tensor]) -> Self:
        """From backbone outputs [B, D, H, W] in order of depth, and `PIXELS`."""
        levels = [maps for name, maps in features.items() if name != PIXELS]
        cells = F.normalize(torch.stack([maps.flatten(2).transpose(1, 2) for maps in levels], 1).float(), dim=-1)
        centered = F.normalize(cells - cells.mean(2, keepdim=True), dim=-1)
        return cls(features[PIXELS], cells, centered, levels[0].shape[2], levels[0].shape[3])


@dataclass(frozen=True, eq=False)
class Appearance(TensorFields):
    """The part of a descriptor that needs no whitening."""

    layouts: Tensor  # [..., L + 3, 12, 12]: each level's similarity to the box's mean, then the pixel layouts
    colors: Tensor  # [..., 10, 3]: the mean RGB of each part
    log_contrasts: Tensor  # [..., 2]: the mean gradient and color distance, by which the pixel layouts were divided
    log_sizes: Tensor  # [..., 2]: width and height in cells


@dataclass(frozen=True, eq=False)
class Descriptors(TensorFields):
    parts: Tensor  # [..., L, 10, D]: the mean cell of each part
    appearance: Appearance


def compute_part_weights(boxes: Tensor, height: int, width: int) -> Tensor:
    """Weights [B, R, 10, N] that average the cells of each part of boxes [B, R, 4]."""
    rows, columns = compute_bin_weights(boxes, 3, height, width)
    outer_rows, outer_columns = compute_bin_weights(scale_boxes(boxes, _SURROUND_SCALE), 1, height, width)
    rows = torch.cat([rows.repeat_interleave(3, 2), outer_rows], 2)
    columns = torch.cat([columns, columns, columns, outer_columns], 2)
    return (rows[..., :, None] * columns[..., None, :]).flatten(3)


def pool_parts(cells: Tensor, weights: Tensor) -> Tensor:
    """Cells [B, L, N, D] and part weights [B, R, 10, N] to parts [B, R, L, 10, D]."""
    batch_size, level_count, _, channel_count = cells.shape
    pooled = weights.flatten(1, 2)[:, None] @ cells
    return pooled.reshape(batch_size, level_count, -1, PART_COUNT, channel_count).transpose(1, 2)


def average_parts(parts: Tensor) -> Tensor:
    """[..., 10, D] to the mean [..., D] of the 3x3 grid, weighted toward its center."""
    return 0.06 * parts[..., 0:9:2, :].sum(-2) + 0.11 * parts[..., 1:9:2, :].sum(-2) + 0.26 * parts[..., 4, :]


@disable_autocast
def compute_appearance(image: ImageMaps, boxes: Tensor) -> tuple[Appearance, Tensor]:
    """The appearance [B, R] of boxes [B, R, 4], and their contrast-normalized pixels [B, R, 3, 48, 48]."""
    batch_size, box_count = boxes.shape[:2]
    regions = scale_boxes(boxes, REGION_SCALE)
    crops = _crop_pixels(image, regions).flatten(0, 1)
    coarse = F.avg_pool2d(crops, _CROP_SIZE // LAYOUT_SIZE)
    interior = coarse[:, :, LAYOUT_INTERIOR, LAYOUT_INTERIOR]
    surround = (coarse.sum((2, 3)) - interior.sum((2, 3))) / (LAYOUT_SIZE**2 - 8**2)
    colors = torch.cat([F.avg_pool2d(crops[:, :, 9:39, 9:39], 10).flatten(2), surround[..., None]], 2).transpose(1, 2)

    gradients = F.avg_pool2d(compute_gradients(crops), _CROP_SIZE // LAYOUT_SIZE)
    crops = crops - surround[..., None, None]
    distances = F.avg_pool2d(crops.abs().mean(1, keepdim=True), _CROP_SIZE // LAYOUT_SIZE)
    gradient_mean, distance_mean = (maps.mean((1, 2, 3), keepdim=True) + 0.002 for maps in (gradients, distances))
    pixel_layouts = 2 * torch.cat([gradients / gradient_mean, distances / distance_mean], 1).sqrt() - 2
    log_contrasts = torch.cat([gradient_mean, distance_mean], 1).flatten(1).log()

    def split_images(values: Tensor) -> Tensor:
        return values.reshape(batch_size, box_count, *values.shape[1:])

    layouts = torch.cat([_compute_self_similarity(image, boxes, regions), split_images(pixel_layouts)], 2)
    appearance = Appearance(layouts, split_images(colors), split_images(log_contrasts), compute_log_sizes(boxes))
    return appearance, split_images(crops / (2 * distance_mean + 0.02))


def compute_gradients(pixels: Tensor) -> Tensor:
    """RGB [B, 3, h, w] to the absolute horizontal and vertical differences [B, 2, h, w]."""
    horizontal = (pixels[:, :, :, 1:] - pixels[:, :, :, :-1]).abs().mean(1, keepdim=True)
    vertical = (pixels[:, :, 1:] - pixels[:, :, :-1]).abs().mean(1, keepdim=True)
    return torch.cat([F.pad(horizontal, (0, 1)), F.pad(vertical, (0, 0, 0, 1))], 1)


@disable_autocast
def describe_boxes(image: ImageMaps, boxes: Tensor) -> Descriptors:
    """The descriptors [B, R] of boxes [B, R, 4]."""
    parts = pool_parts(image.cells, compute_part_weights(boxes, image.height, image.width))
    return Descriptors(parts, compute_appearance(image, boxes)[0])


@disable_autocast
def cluster_image(image: ImageMaps) -> tuple[Tensor, Tensor]:
    """The centroids [B, 16, L, D] of each image's cells, and each cell's assignment [B, N, 16] to them."""
    points = image.cells.transpose(1, 2)
    return cluster_cells(points, torch.ones_like(points[:, :, 0, 0]), CONTEXT_CLUSTERS)


@disable_autocast
def count_context_cells(image: ImageMaps, assignments: Tensor, boxes: Tensor) -> Tensor:
    """[B, R, 16]: how many cells of each cluster lie outside each of boxes [B, R, 4]."""
    return (compute_box_coverage(boxes, image.height, image.width).flatten(2) == 0).float() @ assignments


def cluster_cells(cells: Tensor, weights: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Deterministic soft k-means of cells [B, M, L, D] with weights [B, M], which may be 0.

    Returns:
        The centroids [B, cluster_count, L, D], and the weight [B, M, cluster_count] that each cell gives to each.
    """
    points, cumulative = cells.flatten(2), weights.cumsum(1)
    # The golden-ratio offsets keep the initial centroids of a regular grid from sharing one column.
    ranks = torch.arange(cluster_count, device=cells.device)
    quantiles = (ranks + (0.5 + 0.618034 * ranks) % 1) / cluster_count * cumulative[:, -1:]
    indices = torch.searchsorted(cumulative, quantiles).clamp(max=points.shape[1] - 1)
    centroids = points.take_along_dim(indices[..., None], 1)
    for _ in range(3):
        logits = 2 * points @ centroids.mT - centroids.square().sum(-1)[:, None]
        assignments = (logits / _CLUSTER_TEMPERATURE).softmax(-1) * weights[..., None]
        centroids = assignments.mT @ points / assignments.sum(1)[..., None].clamp(min=1e-6)
    return centroids.unflatten(2, cells.shape[2:]), assignments


def _crop_pixels(image: ImageMaps, regions: Tensor) -> Tensor:
    """[B, R, 3, 48, 48] for regions [B, R, 4]. The image's border pixels extend outward."""
    batch_size, box_count = regions.shape[:2]
    fractions = (torch.arange(_CROP_SIZE, device=regions.device) + 0.5) / _CROP_SIZE
    points = regions[..., :2, None] + (regions[..., 2:, None] - regions[..., :2, None]) * fractions
    xs, ys = 2 * points[:, :, 0] / image.width - 1, 2 * points[:, :, 1] / image.height - 1
    grid = torch.stack(torch.broadcast_tensors(xs[:, :, None, :], ys[:, :, :, None]), -1).flatten(1, 2)
    crops = F.grid_sample(image.pixels, grid, padding_mode="border", align_corners=False)
    return crops.reshape(batch_size, 3, box_count, _CROP_SIZE, _CROP_SIZE).transpose(1, 2)


def _compute_self_similarity(image: ImageMaps, boxes: Tensor, regions: Tensor) -> Tensor:
    """[B, R, L, 12, 12]: twice the cosine between each position of a region and the center of its box."""
    rows, columns = compute_bin_weights(scale_boxes(boxes, 0.7), 1, image.height, image.width)
    weights = (rows[:, :, 0, :, None] * columns[:, :, 0, None, :]).flatten(2)
    means = F.normalize(weights[:, None] @ image.centered, dim=-1)
    cosines = (means @ image.centered.transpose(2, 3)).transpose(1, 2)
    cosines = cosines.reshape(*cosines.shape[:3], image.height, image.width)
    rows, columns = compute_bin_weights(regions, LAYOUT_SIZE, image.height, image.width)
    return 2 * rows[:, :, None] @ cosines @ columns[:, :, None].transpose(3, 4)
