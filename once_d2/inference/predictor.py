"""A model with its test-time settings: the one inference pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor

from once_d2 import limits
from once_d2.codes.class_store import Classes, ClassParameters
from once_d2.data.media.images import ImageLike
from once_d2.data.transforms.input_mapper import InputMapper
from once_d2.modeling import ONCE
from once_d2.modeling.class_batch import ClassBatch, get_whole_tile, limit_low_scores, make_instances
from once_d2.modeling.heads.base import make_empty_detections
from once_d2.structures.tiles import ScalePolicy

from .tiling import detect_with_tiles


@dataclass(frozen=True)
class Predictor:
    """It holds no classes, and no method changes it. The model must be in evaluation mode when one is called."""

    model: ONCE
    mapper: InputMapper
    scale_policy: ScalePolicy
    default_threshold: float
    max_stored_examples: int  # Of each kind in a class, if the head uses stored examples.

    @classmethod
    def from_config(cls, cfg: CfgNode, model: ONCE) -> Self:
        mapper, keys = InputMapper(cfg, model.backbone.size_divisibility), cfg.MODEL.ONCE
        return cls(model, mapper, ScalePolicy.from_config(cfg), keys.SCORE_THRESH, keys.MAX_STORED_EXAMPLES)

    def detect(self, image: ImageLike, classes: Classes, threshold: float = 0.0) -> Instances:
        """`detect_batch` for one image."""
        return self.detect_batch([self.mapper(image)], classes, threshold)[0]

    @torch.no_grad()
    def detect_batch(
        self, batch: Sequence[Mapping[str, Any]], classes: Classes, threshold: float = 0.0, *, joint: bool = False
    ) -> list[Instances]:
        """Detect `classes` in each of `mapper`'s outputs.

        Args:
            threshold: the minimum score. With 0, a class's detections past the head's `detections_per_class` are
                dropped unless they reach `default_threshold`.
            joint: use the other classes' examples as each class's negatives.

        Returns:
            Instances on the CPU, sorted by score, with `pred_boxes` in the original image's pixels and
            `pred_classes` that index `classes`.
        """
        model, parameters = self.model, list(classes.values())
        sizes = [(inputs["height"], inputs["width"]) for inputs in batch]
        if not parameters:
            return [
                make_instances(make_empty_detections(torch.zeros(0)), parameters, size, threshold) for size in sizes
            ]
        class_batch, detections = ClassBatch.stack(parameters, model.device), []
        if joint:
            class_batch = replace(class_batch, states=model.head.add_class_negatives(class_batch.states))
        # Only images of one size share a pass: padding would make results depend on the rest of the batch.
        for _, same_size in groupby(batch, lambda inputs: inputs["image"].shape):
            group = list(same_size)
            features = model.extract_features(*(inputs["image"] for inputs in group))
            for index, inputs in enumerate(group):
                image_features = {name: maps[index, None] for name, maps in features.items()}
                detections.append(
                    detect_with_tiles(model, self.scale_policy, inputs, image_features, class_batch, threshold)
                )
        results = []
        for each, size in zip(detections, sizes, strict=True):
            instances = make_instances(each, parameters, size, threshold).to("cpu")
            if not threshold:
                instances = limit_low_scores(instances, model.head.detections_per_class, self.default_threshold)
            limits.check_limit("The number of detections in an image", len(instances), limits.DETECTIONS_PER_IMAGE)
            results.append(instances)
        return results

    @torch.no_grad()
    def compute_heatmap(self, image: ImageLike, parameters: ClassParameters) -> Tensor:
        """[H, W] from 0 to 1, on the CPU: each cell's center score for one class, in the whole image."""
        inputs, model = self.mapper(image), self.model
        whole, batch = get_whole_tile(inputs), ClassBatch.stack([parameters], model.device)
        class_inputs = batch.make_inputs(whole.get_scale(model.code_space.stride), whole.side)
        features = model.extract_features(inputs["image"])
        return model.head.compute_heatmaps(features, model.code_space, batch.codes[None], class_inputs)[0, 0].cpu()
