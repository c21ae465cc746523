"""The guided head's batches: an image's cached features, and a few target classes with random support boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable

from once_d2.codes import ClassStatistics
from once_d2.codes.prototype import compute_mean_statistics
from once_d2.data import Dataset
from once_d2.engine.loaders.base import LOADER_REGISTRY, LoaderOptions, TrainDataset
from once_d2.modeling import ONCE
from once_d2.modeling.objectives import select_class_targets

from .training_set import TrainingSet


@LOADER_REGISTRY.register()
class CachedEpisodes(TrainDataset):
    @configurable
    def __init__(
        self,
        *,
        options: LoaderOptions,
        training_set: TrainingSet,
        present_classes: int,
        random_classes: int,
        shots: Sequence[int],
        same_image_prob: float,
    ):
        super().__init__(options)
        self.training_set = training_set
        self.present_classes = present_classes
        self.random_classes = random_classes
        self.shots = shots
        self.same_image_prob = same_image_prob
        self._images = np.unique(np.concatenate(training_set.object_images))
        self._classes = np.flatnonzero([len(objects) for objects in training_set.objects])
        self._base_classes = self._classes[self._classes < training_set.num_base_classes]

    @classmethod
    def from_config(cls, cfg: CfgNode, parts: Sequence[Dataset], model: ONCE) -> dict[str, Any]:
        episodes = cfg.DATALOADER.EPISODES
        return {
            "options": LoaderOptions.from_config(cfg),
            "training_set": TrainingSet(cfg, parts, model),
            "present_classes": episodes.PRESENT_CLASSES,
            "random_classes": episodes.RANDOM_CLASSES,
            "shots": episodes.SHOTS,
            "same_image_prob": episodes.SAME_IMAGE_SHARE,
        }

    def initialize(self, model: ONCE) -> None:
        self.training_set.initialize(model)

    def __getitem__(self, position: int) -> dict[str, Any]:
        image, rng = int(self._images[self.get_shuffled_index(position, len(self._images))]), self.make_rng(position)
        # One view for a whole batch, whose features are then of one size.
        query = self.training_set.read(image, position // self.options.batch_size % self.training_set.num_views)

        # An image with too few classes repeats them, with other examples.
        present = np.intersect1d(query["instances"].gt_classes.numpy(), self._classes)
        target_classes = np.resize(rng.permutation(present if len(present) else self._classes), self.present_classes)
        target_classes = np.concatenate([target_classes, rng.choice(self._base_classes, self.random_classes)])
        query["instances"] = select_class_targets(query["instances"], torch.from_numpy(target_classes))
        return {"support": [self._sample_support(label, image, rng) for label in target_classes], "queries": [query]}

    def _sample_support(self, label: int, image: int, rng: np.random.Generator) -> ClassStatistics:
        in_image = self.training_set.object_images[label] == image
        use_same_image = in_image.all() or (in_image.any() and rng.random() < self.same_image_prob)
        candidates = np.flatnonzero(in_image == use_same_image)
        chosen = rng.choice(candidates, min(int(rng.choice(self.shots)), len(candidates)), replace=False)
        return compute_mean_statistics(self.training_set.objects[label][chosen]) | self.training_set.get_context(label)
