"""CenterNet's training augmentation. All its randomness comes from the generator that it is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances
from PIL import Image

from once_d2.structures.tiles import to_tensor

from ..boxes import clip_boxes
from ..dataset import Record, get_boxes_and_classes, load_record_image

_BORDER = 128  # Pixels of each edge that a crop's center avoids; halved until it fits the image.
_LUMA = np.array([0.299, 0.587, 0.114])
_LIGHTING = T.RandomLighting(0.1)  # For its principal axes of ImageNet's colors.
_OBJECT_SHIFT = 0.25  # How far a crop's center may be from its object's, in crop sides.


def make_crop_transform(
    corner: np.ndarray, size: np.ndarray, output_size: tuple[int, int], *, flip: bool, pad: bool = False
) -> T.Transform:
    """Return the transform that crops a window, resizes it and optionally flips it horizontally.

    Args:
        corner, size: the window's x, y and width, height [2], in pixels of the image.
        output_size: height and width.
        pad: allow a window at fractional pixels or outside the image. Resizing is then not antialiased.
    """
    if pad:
        steps = [T.ExtentTransform((*corner, *(corner + size)), output_size, Image.Resampling.BILINEAR)]
    else:
        steps = [T.CropTransform(*corner.tolist(), *size.tolist()), T.ResizeTransform(size[1], size[0], *output_size)]
    return T.TransformList([*steps, T.HFlipTransform(output_size[1]) if flip else T.NoOpTransform()])


class TrainMapper:
    """Takes a square crop, which may extend past the image, then resizes it, flips it and jitters its colors."""

    @configurable
    def __init__(
        self,
        *,
        size: int,
        scales: tuple[float, float],
        object_fractions: Sequence[float],
        color: float,
        mirror: bool = True,
    ):
        """`size` is the output's side in pixels.

        Args:
            scales: the range of the crop's side, relative to the image's longer side.
            object_fractions: if not empty, the range of the fraction of the side that a sampled object spans.
            color: the maximum relative change of brightness, contrast and saturation.
        """
        self.size = size
        self.scales = scales
        self.object_fractions = object_fractions
        self.color = color
        self.mirror = mirror

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        keys = cfg.INPUT.AUGMENT
        return {
            "size": keys.SIZE,
            "scales": keys.SCALES,
            "object_fractions": keys.OBJECT_SHARES,
            "color": keys.COLOUR,
            "mirror": cfg.INPUT.RANDOM_FLIP != "none",
        }

    def __call__(self, record: Record, rng: np.random.Generator, target_class: int | None = None) -> dict[str, Any]:
        """Return "image" [3, size, size] and "instances" in its pixels. The sampled object is of `target_class`."""
        boxes, classes = get_boxes_and_classes(record)
        extent = np.array([record["width"], record["height"]])
        candidates = boxes if target_class is None else boxes[classes == target_class]
        if self.object_fractions and len(candidates):
            corner, side = self._sample_object_window(extent, candidates, rng)
        else:
            corner, side = self._sample_uniform_window(extent, rng)
        flip = rng.random() < 0.5 and self.mirror
        transform = make_crop_transform(corner, np.full(2, side), (self.size, self.size), flip=flip, pad=True)
        image = self._jitter_colors(transform.apply_image(load_record_image(record)), rng)
        boxes = Boxes(torch.tensor(clip_boxes(transform.apply_box(boxes), self.size, self.size)))
        instances = Instances((self.size, self.size), gt_boxes=boxes, gt_classes=torch.from_numpy(classes))
        return {"image": to_tensor(image), "instances": instances[boxes.nonempty()]}

    def _sample_uniform_window(self, extent: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        side = extent.max() * rng.uniform(*self.scales)
        border = _BORDER / 2 ** np.floor(np.log2(4 * _BORDER / extent)).clip(min=0)
        return rng.uniform(border, extent - border) - side / 2, side

    def _sample_object_window(
        self, extent: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
        index = rng.choice(len(boxes), p=sizes / sizes.sum())
        side = np.clip(
            sizes[index] / rng.uniform(min(self.object_fractions), max(self.object_fractions)),
            *(extent.max() * np.array(self.scales)),
        )
        center = boxes[index].reshape(2, 2).mean(0) + side * rng.uniform(-_OBJECT_SHIFT, _OBJECT_SHIFT, 2)
        slack = extent - side
        return np.clip(center - side / 2, np.minimum(slack, 0), np.maximum(slack, 0)), side

    def _jitter_colors(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The four changes are all affine in RGB, so one matrix makes them."""
        brightness, contrast, saturation = 1 + rng.uniform(-self.color, self.color, 3)
        matrix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
        lighting = _LIGHTING.eigen_vecs @ (_LIGHTING.eigen_vals * rng.normal(0, _LIGHTING.scale, 3))
        shift = brightness * (1 - contrast) * (image[::8, ::8] @ _LUMA).mean() + 255 * lighting * (self.color > 0)
        return np.asarray(Image.fromarray(image).convert("RGB", tuple(np.c_[matrix, shift].flat)))
