"""Detecting a set of solved classes in one view of an image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from detectron2.structures import Instances
from torch import Tensor

from once_d2.codes.box_calibration import calibrate_class_boxes
from once_d2.codes.class_store import ClassParameters
from once_d2.codes.sizes import compute_size_priors
from once_d2.structures.box_ops import rank_within_classes
from once_d2.structures.tiles import Tile

from .heads.base import ClassInputs, Detections, sort_by_score
from .network import Network


@dataclass(frozen=True)
class ClassBatch:
    """One or more solved classes, stacked on the model's device."""

    codes: Tensor  # [C, F, D + 1]
    states: Sequence[Any]
    example_counts: Tensor  # [C]
    size_sums: Tensor  # [C, 3, 4]

    @classmethod
    def stack(cls, classes: Sequence[ClassParameters], device: torch.device) -> Self:
        return cls(
            torch.stack([each.code for each in classes]).to(device),
            [each.head_state for each in classes],
            torch.tensor([float(each.record.examples) for each in classes], device=device),
            torch.stack([each.size_sums for each in classes]).to(device),
        )

    def __getitem__(self, labels: Tensor) -> "ClassBatch":
        states = [self.states[label] for label in labels.tolist()]
        return ClassBatch(self.codes[labels], states, self.example_counts[labels], self.size_sums[labels])

    def make_inputs(self, pixels_per_cell: float | Tensor, image_side: float | None) -> ClassInputs:
        """For one view, with the arguments of `compute_size_priors`."""
        priors = compute_size_priors(self.size_sums, pixels_per_cell, image_side)
        return ClassInputs(self.states, self.example_counts, priors)


def get_whole_tile(inputs: Mapping[str, Any]) -> Tile:
    """The tile that the "image" of a model input shows: the whole original, of "height" and "width"."""
    height, width = inputs["image"].shape[1:]
    return Tile((0, 0, inputs.get("width", width), inputs.get("height", height)), (width, height))


def detect_in_tile(
    network: Network,
    tile: Tile,
    features: Mapping[str, Tensor],
    batch: ClassBatch,
    threshold: float,
    image_side: float | None,
) -> Detections:
    """Run the head on the features [1, D, H, W] of `tile`. The boxes are in the original image's pixels.

    Args:
        image_side: as for `compute_size_priors`.
    """
    feature_stats, (width, height) = network.code_space, tile.size
    class_inputs = batch.make_inputs(tile.get_scale(feature_stats.stride), image_side)
    instances = network.head.detect(features, feature_stats, batch.codes, (height, width), threshold, class_inputs)
    return tile.to_image(instances.pred_boxes.tensor), instances.scores, instances.pred_classes


def make_instances(
    detections: Detections, classes: Sequence[ClassParameters], image_size: tuple[int, int], threshold: float
) -> Instances:
    """Calibrate, clip, filter and sort detections in the pixels of an image of `image_size` (height, width)."""
    boxes, scores, labels = detections
    boxes = calibrate_class_boxes(
        boxes, labels, [each.box_calibration for each in classes], math.sqrt(math.prod(image_size))
    )
    instances = sort_by_score([(boxes, scores, labels)], image_size)
    instances.pred_boxes.clip(image_size)
    return instances[instances.pred_boxes.nonempty() & (instances.scores >= threshold)]


def limit_low_scores(instances: Instances, max_per_class: int, exempt_score: float) -> Instances:
    """Keep the first `max_per_class` of each class among sorted `instances`, and all that score `exempt_score`."""
    return instances[(rank_within_classes(instances.pred_classes) < max_per_class) | (instances.scores >= exempt_score)]
