"""Compositing instances, and tracking their visible pixels to derive boxes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageFilter
from scipy.ndimage import find_objects

IMAGE_SIZE = 448
_MIN_BOX_SIDE = 3


@dataclass(frozen=True)
class Patch:
    """An instance at its final scale and rotation."""

    image: Image.Image  # RGBA.
    mask: np.ndarray  # Boolean [height, width]: the pixels that the box must enclose.

    @classmethod
    def from_image(cls, image: Image.Image, alpha_threshold: int = 96) -> Self:
        image = image.crop(image.getbbox())
        return cls(image, np.asarray(image.getchannel("A")) > alpha_threshold)


@dataclass(frozen=True)
class Shadow:
    offset: tuple[int, int]
    opacity: float


class Canvas:
    def __init__(self, image: Image.Image, shadow: Shadow | None = None):
        self.image = image
        self._shadow = shadow
        self._instance_ids = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.int16)  # 0 is the background.
        self._labels: list[int] = []
        self._occlusion_budgets = [float("inf")]  # By instance id: how many more pixels may be covered.

    def paste_patch(
        self, patch: Patch, center: np.ndarray, label: int, max_overlap: float = 0, min_inside: float = 1
    ) -> bool:
        """Paste `patch` if it satisfies both constraints, and return whether it did.

        `max_overlap` bounds the fraction of the mask that covers other instances, and the fraction that later
        instances may cover. `min_inside` is the minimum fraction of the mask inside the image.
        """
        height, width = patch.mask.shape
        left, top = round(center[0] - width / 2), round(center[1] - height / 2)
        x0, y0, x1, y1 = max(left, 0), max(top, 0), min(left + width, IMAGE_SIZE), min(top + height, IMAGE_SIZE)
        if x1 <= x0 or y1 <= y0:
            return False
        mask, area = patch.mask[y0 - top : y1 - top, x0 - left : x1 - left], np.count_nonzero(patch.mask)
        region = self._instance_ids[y0:y1, x0:x1]
        covered_ids = region[mask]
        if len(covered_ids) < max(min_inside * area, 1) or np.count_nonzero(covered_ids) > max_overlap * area:
            return False
        counts = np.bincount(covered_ids)
        losses = [(index, counts[index]) for index in counts.nonzero()[0]]
        if any(count > self._occlusion_budgets[index] for index, count in losses):
            return False
        for index, count in losses:
            self._occlusion_budgets[index] -= count
        if self._shadow:
            self._paste_shadow(patch, left, top, self._shadow)
        self.image.paste(patch.image, (left, top), patch.image)
        self._labels.append(label)
        self._occlusion_budgets.append(max_overlap * area - (area - len(covered_ids)))
        region[mask] = len(self._labels)
        return True

    def compute_boxes(self) -> list[tuple[int, list[int]]]:
        """Each instance's label, and the x, y, width and height of its visible pixels."""
        boxes = []
        for label, (rows, columns) in zip(self._labels, find_objects(self._instance_ids), strict=True):
            box = [columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start]
            if max(box[2:]) >= _MIN_BOX_SIDE:
                boxes.append((label, box))
        return boxes

    def _paste_shadow(self, patch: Patch, left: int, top: int, shadow: Shadow) -> None:
        padding = 3
        alpha = np.zeros((patch.image.height + 2 * padding, patch.image.width + 2 * padding), np.uint8)
        alpha[padding:-padding, padding:-padding] = np.asarray(patch.image.getchannel("A")) * shadow.opacity
        corner = (left - padding + shadow.offset[0], top - padding + shadow.offset[1])
        self.image.paste((0, 0, 0), corner, Image.fromarray(alpha).filter(ImageFilter.BoxBlur(2)))
