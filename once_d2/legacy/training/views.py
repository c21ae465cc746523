"""Fixed augmentations of the training images, whose frozen backbone features can be cached."""

from dataclasses import dataclass

import numpy as np
from detectron2.data import transforms as T

from once_d2.data.boxes import clip_boxes_to_crop
from once_d2.data.dataset import Record, get_boxes_and_classes
from once_d2.data.transforms.augmentation import make_crop_transform


@dataclass(frozen=True)
class View:
    """Crop, mirror if `index` is odd, and stretch to `height` x `width`: one size lets a batch be one tensor."""

    index: int
    height: int
    width: int
    min_crop: float  # Each side keeps between this fraction of its length and all of it.

    def transform(self, image_index: int, height: int, width: int) -> T.Transform:
        """What this view does to one image of the dataset; the same on every call."""
        rng = np.random.default_rng([self.index, image_index])
        size = np.array([height, width])
        crop_size = np.ceil(size * rng.uniform(self.min_crop, 1, 2)).astype(int)
        corner = rng.integers(size - crop_size + 1)
        return make_crop_transform(corner[::-1], crop_size[::-1], (self.height, self.width), flip=self.index % 2 == 1)

    def transform_boxes(self, image_index: int, record: Record) -> tuple[np.ndarray, np.ndarray]:
        """The boxes [N, 4] (x0, y0, x1, y1 in this view's pixels) that stay visible, and their classes [N]."""
        boxes, classes = get_boxes_and_classes(record)
        boxes = self.transform(image_index, record["height"], record["width"]).apply_box(boxes)
        visible, keep = clip_boxes_to_crop(boxes, self.height, self.width)
        return visible[keep], classes[keep]
