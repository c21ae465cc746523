"""From an image to the dict that the model takes at test time."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import transforms as T
from PIL import Image
from torch import Tensor

from once_d2.errors import ModelError
from once_d2.structures.tiles import to_tensor

from ..media.images import ImageLike, load_pil_image

# Zoom, stretch and brightness of the augmented views. Every other view is mirrored.
_VIEWS = [(1, 1, 1), (1, 1, 1), (1.35, 1.1, 0.8), (0.8, 0.9, 1.2), (0.8, 1.15, 0.85), (1.35, 0.87, 1.15)]


class InputMapper:
    """Resizes an image to a whole number of feature-map cells, so that it needs no padding.

    The limits apply to the cell count, not to a side, because time and memory depend on the count.
    """

    @configurable
    def __init__(self, *, stride: int, pixels_per_cell: float, min_cells: int, max_cells: int, views: int = 1):
        """`views` is the number of augmented versions of an example image that enrollment encodes."""
        if not 1 <= views <= len(_VIEWS):
            raise ModelError(f"INPUT.ENROLMENT_VIEWS must be from 1 to {len(_VIEWS)}, got {views}.")
        self.views = views
        self.stride = stride
        self.pixels_per_cell = pixels_per_cell
        self.min_cells = min_cells
        self.max_cells = max_cells

    @classmethod
    def from_config(cls, cfg: CfgNode, stride: int) -> dict[str, Any]:
        low, high = cfg.INPUT.CELLS_TEST
        return {
            "stride": stride,
            "pixels_per_cell": cfg.INPUT.PIXELS_PER_CELL,
            "min_cells": low,
            "max_cells": high,
            "views": cfg.INPUT.ENROLMENT_VIEWS,
        }

    def compute_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the resized height and width in pixels, both multiples of `stride`."""
        cells = min(max(height * width / self.pixels_per_cell**2, self.min_cells), self.max_cells)
        scale = math.sqrt(cells / (height * width))
        rows, columns = (min(max(round(side * scale), 1), self.max_cells) for side in (height, width))
        return rows * self.stride, columns * self.stride

    def __call__(self, image: ImageLike) -> dict[str, Any]:
        """Return detectron2's input dict, with "image" [3, h, w] resized and "original" a full-size PIL image."""
        original = load_pil_image(image)
        height, width = original.height, original.width
        resized = original.resize(self.compute_input_size(height, width)[::-1], Image.Resampling.BILINEAR)
        return {"image": to_tensor(np.asarray(resized)), "height": height, "width": width, "original": original}

    def map_with_boxes(
        self, image: np.ndarray, box_lists: Iterable[np.ndarray], view: int = 0
    ) -> tuple[Tensor, list[Tensor]]:
        """The resized image [3, h, w], and each [K, 4] (x0, y0, x1, y1) in its pixels. View 0 is not augmented."""
        zoom, stretch, brightness = _VIEWS[view]
        cells = np.array(self.compute_input_size(*image.shape[:2])) / self.stride * zoom * [1 / stretch, stretch]
        height, width = (self.stride * cells.round().clip(min=1).astype(int)).tolist()
        flip = T.HFlipTransform(width) if view % 2 else T.NoOpTransform()
        transform = T.TransformList([T.ResizeTransform(*image.shape[:2], height, width), flip])
        pixels = transform.apply_image(image)
        if brightness != 1:
            pixels = (pixels * np.float32(brightness)).clip(max=255).astype(np.uint8)
        resized_boxes = [torch.from_numpy(transform.apply_box(boxes.astype(float))).float() for boxes in box_lists]
        return to_tensor(pixels), resized_boxes
