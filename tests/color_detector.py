"""A detector of saturated red, green and blue regions, for tests whose subject is not the model."""

from types import SimpleNamespace

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image, ImageDraw
from scipy import ndimage

from once_d2 import DetectionResult, limits
from once_d2.data.media.images import load_pil_image

CLASS_NAMES = ["red", "green", "blue"]
COLORS = dict(zip(CLASS_NAMES, ["#f00", "#0f0", "#00f"], strict=True))


class ColorDetector:
    """It is its own snapshot. A region's own class scores 0.9, and the next class 0.6."""

    class_names = CLASS_NAMES
    default_threshold = 0.5

    def __init__(self, max_region_count=1000):
        self.point_names, self._max_region_count = {}, max_region_count

    def get_class_records(self):
        return {name: SimpleNamespace(label_id=None, keypoints=None) for name in CLASS_NAMES}

    def get_snapshot(self):
        return self

    def detect(self, image, threshold=None, joint=False):
        pixels = np.asarray(load_pil_image(image))
        regions = [
            ([columns.start, rows.start, columns.stop, rows.stop], class_index)
            for class_index in range(3)
            for rows, columns in ndimage.find_objects(ndimage.label(pixels[..., class_index] > 128)[0])
        ]
        limits.check_limit("The number of detections", len(regions), self._max_region_count)
        rows = [(box, (index + shift) % 3, score) for shift, score in enumerate([0.9, 0.6]) for box, index in regions]
        result = create_result(rows, pixels.shape[:2])
        return result[result.scores >= (self.default_threshold if threshold is None else threshold)]

    def detect_each(self, images, threshold=None, joint=False, progress=True):
        return (self.detect(image, threshold) for image in images)


def create_result(rows, image_size=(100, 200), class_names=CLASS_NAMES):
    """Each row is (box, class index, score)."""
    boxes, classes, scores = zip(*rows, strict=True) if rows else ((), (), ())
    instances = Instances(
        image_size,
        pred_boxes=Boxes(torch.tensor(boxes, dtype=torch.float32)),
        scores=torch.tensor(scores),
        pred_classes=torch.tensor(classes, dtype=torch.int64),
    )
    return DetectionResult.from_instances(instances, class_names)


def render_squares(squares, occluded_columns=None, size=(200, 100)):
    """Each square is (class name, left, top) and has a side of 20 pixels."""
    image = Image.new("RGB", size)
    for name, left, top in squares:
        ImageDraw.Draw(image).rectangle([left, top, left + 19, top + 19], COLORS[name])
    if occluded_columns:
        image.paste("black", (occluded_columns[0], 0, occluded_columns[1], size[1]))
    return image
