"""A training set's cached backbone features, and the mean cell of every box."""

import logging
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor
from tqdm import tqdm

from once_d2.codes import ClassRecord, ClassStatistics
from once_d2.codes.context import compute_image_context
from once_d2.codes.prototype import Prototype, compute_object_mean, compute_object_statistics
from once_d2.codes.space import pool_boxes
from once_d2.data import Dataset
from once_d2.engine.loaders.background import sample_evenly
from once_d2.errors import ModelError
from once_d2.modeling import ONCE
from once_d2.structures.box_ops import compute_area
from once_d2.utils.cache import get_cache_directory

from .feature_cache import FeatureCache, compute_images_digest
from .views import View

logger = logging.getLogger(__name__)

_BACKGROUND_IMAGES = 2000  # Enough for a covariance of a few hundred channels.


class TrainingSet:
    objects: list[Tensor]  # By class, with the base classes first: [boxes, D], from the first view.
    object_images: list[np.ndarray]  # By class: [boxes], the index of the image that each is in.

    def __init__(self, cfg: CfgNode, parts: Sequence[Dataset], model: ONCE):
        if not isinstance(model.code_source, Prototype):
            raise ModelError("Episodes on cached features need a CODE_SOURCE that extends Prototype, as ridge does.")
        self._main = Dataset.concatenate(parts)
        parts = [*parts, *map(Dataset.from_catalog, cfg.DATASETS.PRACTICE)]
        self.dataset = Dataset.concatenate(parts)
        self.num_base_classes = len(self._main.class_names)
        # Each part has its own caches, so that adding a small dataset to a large one does not refill the large one's.
        self.caches = [_fill_caches(cfg, model, part) for part in parts]
        self.num_views = len(cfg.INPUT.VIEWS)
        self._part_indices = [
            (number, index) for number, part in enumerate(parts) for index in range(len(part.records))
        ]
        self._feature_stats = model.code_space
        self._pool_objects()
        self._contexts: dict[int, ClassStatistics] = {}

    def initialize(self, model: ONCE) -> None:
        """Set the parts of `model` that are measured rather than learned: its background and its base classes."""
        model.code_space.fit(map(self._read_cells, sample_evenly(range(len(self._main.records)), _BACKGROUND_IMAGES)))
        records, base_prototypes = self.make_base_records(model), model.code_space.get_buffer("familiar")
        model.code_book.records = records
        means = [compute_object_mean(record.statistics) for record in records.values()]
        for row, mean in zip(base_prototypes, chain(means, repeat(model.code_space.mean)), strict=False):
            row.copy_(mean)

    def make_base_records(self, model: ONCE) -> dict[str, ClassRecord]:
        """From all the boxes of each class."""
        return {
            name: ClassRecord(
                model.solver.default_source,
                len(objects),
                compute_object_statistics(
                    objects.to(model.device),
                    compute_area(boxes).to(model.device),
                    torch.ones(len(boxes), device=model.device),
                    model.code_space,
                ),
            )
            for name, objects, boxes in zip(self._main.class_names, self.objects, self._boxes, strict=False)
            if len(objects)
        }

    def read(self, image: int, view: int) -> dict[str, Any]:
        """The "features" and "instances" of one view of an image."""
        part, index = self._part_indices[image]
        cache = self.caches[part][view]
        boxes, classes = map(torch.from_numpy, cache.view.transform_boxes(index, self.dataset.records[image]))
        instances = Instances((cache.view.height, cache.view.width), gt_boxes=Boxes(boxes), gt_classes=classes)
        return {"features": cache.read(index), "instances": instances}

    def get_context(self, label: int) -> ClassStatistics:
        """Return the context statistics of a class from DATASETS.PRACTICE, which has its own domain; {} for others."""
        if label >= self.num_base_classes and label not in self._contexts:
            cells = (
                self._read_cells(int(self.object_images[label][0])).flatten(0, 1).to(self._feature_stats.mean.device)
            )
            self._contexts[label] = compute_image_context(
                cells, self.objects[label].mean(0).to(cells.device), self._feature_stats
            )
        return self._contexts.get(label, {})

    def _read_cells(self, image: int) -> Tensor:
        return self._feature_stats.get_cells(self.read(image, 0)["features"])[0]

    def _pool_objects(self) -> None:
        pooled, boxes, classes, images = [], [], [], []
        for image in tqdm(range(len(self.dataset.records)), "Pooling boxes", unit="image", disable=None):
            view = self.read(image, 0)
            boxes.append(view["instances"].gt_boxes.tensor / self._feature_stats.stride)
            pooled.append(pool_boxes(self._feature_stats.get_cells(view["features"])[0], boxes[-1]))
            classes += view["instances"].gt_classes.tolist()
            images += [image] * len(boxes[-1])
        all_pooled, all_boxes = torch.cat(pooled), torch.cat(boxes)
        all_classes, all_images = np.array(classes), np.array(images)
        members = [np.flatnonzero(all_classes == label) for label in range(len(self.dataset.class_names))]
        self.objects = [all_pooled[indices] for indices in members]
        self._boxes = [all_boxes[indices] for indices in members]
        self.object_images = [all_images[indices] for indices in members]


def _fill_caches(cfg: CfgNode, model: ONCE, dataset: Dataset) -> list[FeatureCache]:
    backbone, images_digest = model.backbone, compute_images_digest(dataset.records)
    backbone_name = repr((backbone.identity, backbone.dtype, cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD))
    caches = []
    for index, (height, width, min_crop) in enumerate(cfg.INPUT.VIEWS):
        if height % backbone.size_divisibility or width % backbone.size_divisibility or not 0 < min_crop <= 1:
            raise ModelError(f"INPUT.VIEWS needs sides divisible by {backbone.size_divisibility} and crops in (0, 1].")
        cache = FeatureCache(
            cfg.DATALOADER.FEATURE_CACHE_DIR or str(get_cache_directory("features")),
            images_digest=images_digest,
            backbone_name=backbone_name,
            shapes=backbone.output_shape(),
            view=View(index, height, width, float(min_crop)),
        )
        logger.info("Features of view %d are kept in %s", index, cache.directory)
        cache.fill(dataset.records, model.extract_features)
        caches.append(cache)
    return caches
