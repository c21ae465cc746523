"""Random crops around the annotated boxes, at about the test-time scale, as backbone features."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances
from torch import Tensor
from tqdm import tqdm

from once_d2.codes import ClassRecord
from once_d2.codes.descriptors import PIXELS
from once_d2.data.boxes import clip_boxes_to_crop
from once_d2.data.dataset import load_record_image
from once_d2.data.transforms.augmentation import make_crop_transform
from once_d2.inference.predictor import Predictor
from once_d2.structures.box_ops import compute_object_sizes
from once_d2.structures.tiles import to_tensor

from .ignore_regions import AdaptationImage

_SIDE = 252  # Pixels of the network's input.
_MAX_ZOOM = 1.4  # As a factor in either direction.
_MAX_STRETCH = 1.2
_MARGIN = 1.3  # A crop is at least this many times its object's size.


@dataclass(frozen=True)
class Crop:
    features: dict[str, Tensor]  # 16-bit [H, W, D], on the CPU
    objects: Instances  # As in `AdaptationImage`, in the crop's pixels.
    label: int  # The class of the box that the crop was sampled for.
    classes: list[ClassRecord]
    scale: float  # The image's pixels along one cell.


@torch.no_grad()
def sample_crops(
    predictor: Predictor, images: Sequence[AdaptationImage], count: int, rng: np.random.Generator
) -> list[Crop]:
    """Return about `count` crops, divided equally among the classes."""
    model, mapper = predictor.model, predictor.mapper
    boxes_by_class = defaultdict(list)
    for index, image in enumerate(images):
        annotated = image.objects[~image.objects.gt_ignore]
        for box, label in zip(annotated.gt_boxes.tensor.numpy(), annotated.gt_classes.tolist(), strict=True):
            boxes_by_class[label].append((index, box))
    boxes_by_image = defaultdict(list)
    for label, boxes in boxes_by_class.items():
        for choice in np.resize(rng.permutation(len(boxes)), max(count // len(boxes_by_class), 1)):
            index, box = boxes[choice]
            boxes_by_image[index].append((label, box))

    side, crops = math.ceil(_SIDE / mapper.stride) * mapper.stride, []
    for index in tqdm(sorted(boxes_by_image), "Cropping", unit="image", disable=None):
        image, pixels = images[index], load_record_image(images[index].record)
        height, width = pixels.shape[:2]
        whole_scale = mapper.stride * height / mapper.compute_input_size(height, width)[0]
        for label, box in boxes_by_image[index]:
            size = compute_object_sizes(torch.tensor(box[None])).item()
            scale = predictor.scale_policy.select_scale(size, whole_scale, height, width) or whole_scale
            nominal_side = side / mapper.stride * scale
            transform = _sample_crop_transform(box, np.array(pixels.shape[1::-1]), nominal_side, side, rng)
            maps = model.extract_features(to_tensor(transform.apply_image(pixels)))
            features = {
                name: each[0].permute(1, 2, 0).to("cpu", torch.half if name == PIXELS else torch.bfloat16)
                for name, each in maps.items()
            }
            zoom = compute_object_sizes(torch.tensor(transform.apply_box(box[None]))).item() / size
            objects = _transform_instances(image.objects, transform, side)
            crops.append(Crop(features, objects, label, image.classes, model.code_space.stride / zoom))
    return crops


def _sample_crop_transform(
    box: np.ndarray, extent: np.ndarray, nominal_side: float, side: int, rng: np.random.Generator
) -> T.Transform:
    """Sample a window of about `nominal_side` pixels that contains `box`, in an image of width and height `extent`."""
    size = nominal_side * _MAX_ZOOM ** rng.uniform(-1, 1) * _MAX_STRETCH ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
    size = size * max(1, (_MARGIN * (box[2:] - box[:2]) / size).max())
    size = np.minimum(np.ceil(size), extent).astype(int)
    corner = (box[2:] - size + rng.random(2) * (size - (box[2:] - box[:2]))).round().clip(0, extent - size).astype(int)
    return make_crop_transform(corner, size, (side, side), flip=rng.random() < 0.5)


def _transform_instances(objects: Instances, transform: T.Transform, side: int) -> Instances:
    boxes, keep = clip_boxes_to_crop(transform.apply_box(objects.gt_boxes.tensor.numpy()), side, side)
    fields = objects.get_fields() | {"gt_boxes": Boxes(torch.from_numpy(boxes))}
    return Instances((side, side), **fields)[torch.from_numpy(keep)]
