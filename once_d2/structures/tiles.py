"""Tiles: resized regions of an image, for objects that are too small in the whole image and for keypoints.

A *scale* is the number of the image's pixels along one cell of the backbone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import product
from typing import Self

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

_FINEST_SCALE = 4.0
_MIN_ZOOM = 1.3  # No tiles are used that would enlarge the whole image by less.
_TILE_CELLS = 32  # Attention costs more per cell in a larger one.
_OVERLAP_CELLS = 7  # An object of the typical size is entirely inside some tile.
_INSTANCE_MARGIN = 0.1  # On every side of a box, in its longer side.
_INSTANCE_PIXELS = 280  # The side of a square with as many pixels as an instance's tile.


def to_tensor(image: np.ndarray) -> Tensor:
    """uint8 [H, W, 3] to the uint8 [3, H, W] that detectron2's models take."""
    return torch.tensor(np.ascontiguousarray(image)).permute(2, 0, 1)


@dataclass(frozen=True)
class Tile:
    box: tuple[float, float, float, float]  # x0, y0, x1, y1 in the image's pixels
    size: tuple[int, int]  # Width and height of the backbone's input.
    fill: tuple[int, ...] = (0, 0, 0)

    @property
    def side(self) -> float:
        """The side of a square with the area of `box`, in the image's pixels."""
        x0, y0, x1, y1 = self.box
        return math.sqrt((x1 - x0) * (y1 - y0))

    def get_scale(self, stride: int) -> float:
        """Return the image's pixels along one cell of a backbone with `stride`."""
        x0, y0, x1, y1 = self.box
        return stride * math.sqrt((x1 - x0) * (y1 - y0) / math.prod(self.size))

    def extract_pixels(self, image: Image.Image) -> np.ndarray:
        """uint8 [height, width, 3]. Whatever lies outside the image has the color `fill`."""
        corners = np.reshape(self.box, (2, 2))
        zoom = self.size / (corners[1] - corners[0])
        low, high = ((corners.clip(0, image.size) - corners[0]) * zoom).round().astype(int)
        source = (np.stack([low, high]) / zoom + corners[0]).clip(0, image.size)
        canvas = Image.new("RGB", self.size, self.fill)
        if (high > low).all():
            part = image.resize(tuple((high - low).tolist()), Image.Resampling.BILINEAR, tuple(source.flat))
            canvas.paste(part, tuple(low.tolist()))
        return np.asarray(canvas)

    def crop(self, image: Image.Image) -> Tensor:
        """`extract_pixels` as a uint8 tensor [3, height, width]."""
        return to_tensor(self.extract_pixels(image))

    def from_image(self, boxes: Tensor) -> Tensor:
        """Boxes [N, 4] in the image's pixels to the tile's, clipped to it."""
        corner, zoom = self._get_affine(boxes)
        return clip_boxes_to_image((boxes - corner) * zoom, self.size[::-1])

    def to_image(self, boxes: Tensor) -> Tensor:
        """Map boxes [N, 4] from the tile's pixels to the image's."""
        corner, zoom = self._get_affine(boxes)
        return boxes / zoom + corner

    def get_grid_geometry(self, height: int, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """For a map of the tile: the first cell's center [2], and the step [2] to the next, in the image's pixels."""
        box = like.new_tensor(self.box)
        step = (box[2:] - box[:2]) / like.new_tensor([width, height])
        return box[:2] + step / 2, step

    def _get_affine(self, like: Tensor) -> tuple[Tensor, Tensor]:
        box = like.new_tensor(self.box)
        return box[:2].tile(2), (like.new_tensor(self.size) / (box[2:] - box[:2])).tile(2)


@dataclass(frozen=True)
class ScalePolicy:
    """Chooses the scale at which a class is enrolled and searched for. config.py describes the fields."""

    zoom_below: float
    object_cells: float
    min_pixels_per_cell: float
    budget_cells: int
    few_shot_pixels_per_cell: float
    max_cells: int

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        tiling = cfg.MODEL.ONCE.TILING
        return cls(cfg.MODEL.ONCE.ZOOM_BELOW, *(tiling[field.name.upper()] for field in fields(cls)[1:]))

    def select_scale(
        self, size: float, whole_scale: float, height: int, width: int, example_count: float = math.inf
    ) -> float | None:
        """The scale of the tiles for objects of `size` pixels, or None if the whole image's scale is sufficient.

        Scales go in steps of √2, so that classes of similar sizes share their tiles.
        """
        if size >= self.zoom_below * whole_scale:
            return None
        finest = min(self.min_pixels_per_cell, math.sqrt(height * width / self.budget_cells))
        finest = max(finest, self.few_shot_pixels_per_cell / max(example_count, 1))
        preferred = 2 ** (math.floor(2 * math.log2(size / self.object_cells)) / 2)
        scale = max(preferred, finest, _FINEST_SCALE, math.sqrt(height * width / self.max_cells))
        return scale if scale < whole_scale / _MIN_ZOOM else None


def make_tiles(height: int, width: int, scale: float, stride: int) -> list[Tile]:
    """Overlapping tiles of one size that cover the image."""
    (rows, ys), (columns, xs) = _compute_spans(height, scale), _compute_spans(width, scale)
    return [Tile((x0, y0, x1, y1), (columns * stride, rows * stride)) for (y0, y1), (x0, x1) in product(ys, xs)]


def find_nearest_tile(tiles: list[Tile], box: Tensor) -> Tile:
    """Return the tile whose center is nearest to that of `box` [4], in the image's pixels."""
    return tiles[int((torch.tensor([tile.box for tile in tiles]) - box).view(-1, 2, 2).sum(1).norm(dim=1).argmin())]


def make_instance_tile(box: Sequence[float], step: int, square: bool = False) -> Tile:
    """Return a tile centered on `box` (x0, y0, x1, y1 in the image's pixels), whose sides are multiples of `step`."""
    corners = np.reshape(box, (2, 2)).astype(float)
    sides = corners[1] - corners[0]
    sides = (np.full(2, sides.max()) if square else sides) + 2 * _INSTANCE_MARGIN * sides.max()
    width, height = (step * (sides / np.sqrt(sides.prod()) * _INSTANCE_PIXELS / step).round().astype(int)).tolist()
    x0, y0, x1, y1 = (corners.mean(0) + sides * [[-0.5], [0.5]]).flatten().tolist()
    return Tile((x0, y0, x1, y1), (width, height))


def _compute_spans(length: int, scale: float) -> tuple[int, list[tuple[float, float]]]:
    """The cells along one side of a tile, and where each tile starts and ends on that axis, in pixels."""
    cells = max(round(length / scale), 1)
    count = max(math.ceil((cells - _OVERLAP_CELLS) / (_TILE_CELLS - _OVERLAP_CELLS)), 1)
    side = math.ceil((cells + (count - 1) * _OVERLAP_CELLS) / count)
    starts = np.linspace(0, cells - side, count).tolist()
    return side, [(start * length / cells, min((start + side) * length / cells, length)) for start in starts]
