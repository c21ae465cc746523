"""Stage II's batches: few-shot tasks, in which base classes simulate novel ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data.transforms import HFlipTransform
from torch import Tensor

from once_d2.data import Dataset
from once_d2.data.dataset import Record, compute_object_fractions, get_boxes_and_classes, load_record_image
from once_d2.data.transforms.augmentation import TrainMapper
from once_d2.data.transforms.input_mapper import InputMapper
from once_d2.errors import LabelError
from once_d2.modeling import ONCE
from once_d2.modeling.objectives import select_class_targets

from .background import fit_background
from .base import LOADER_REGISTRY, LoaderOptions, TrainDataset

_MAX_ATTEMPTS = 100


@dataclass(frozen=True)
class Example:
    record: Record
    box: np.ndarray  # x0, y0, x1, y1 in the image's pixels


@dataclass(frozen=True)
class Task:
    classes: list[int]
    support: list[list[Example]]  # By class.
    queries: list[tuple[int, Record]]  # Each with the class that it was drawn for.


class TaskSampler:
    def __init__(
        self,
        dataset: Dataset,
        *,
        classes: int,
        shots: Sequence[int],
        queries_per_class: int,
        min_object_fraction: float = 0.0,
        disjoint: bool = True,
    ):
        """Each task has `classes` classes, with `queries_per_class` query images each.

        Args:
            shots: each task samples its K from this list. A class with fewer boxes available uses all of them.
            min_object_fraction: of the image's side. Smaller objects are not examples, and select no query.
            disjoint: no image of a task is both support and query.
        """
        self.name, self.shots, self.queries_per_class, self.disjoint = dataset.name, shots, queries_per_class, disjoint
        self.records = dataset.records
        self.examples = defaultdict(list)
        for record in dataset.records:
            for box, label, fraction in zip(
                *get_boxes_and_classes(record), compute_object_fractions(record), strict=True
            ):
                if fraction >= min_object_fraction:
                    self.examples[int(label)].append(Example(record, box))
        files = {label: {each.record["file_name"] for each in examples} for label, examples in self.examples.items()}
        self.labels = sorted(label for label in files if len(files[label]) > disjoint)
        self.groups = defaultdict(list)  # A task's classes come from one, such as the keypoints of one garment.
        for label in self.labels:
            self.groups[dataset.categories.get(dataset.class_names[label], {}).get("group")].append(label)
        self.classes = min([classes, *map(len, self.groups.values())])
        if not self.labels:
            raise LabelError(f"Episodes need a class with large enough boxes in two images, and {self.name} has none.")

    def sample_task(self, rng: np.random.Generator) -> Task:
        """Raises LabelError if no task with disjoint support and queries is sampled."""
        for _ in range(_MAX_ATTEMPTS):
            labels = rng.choice(self._sample_group(rng), self.classes, replace=False).tolist()
            shots = int(rng.choice(self.shots))
            queries = [
                (label, self.examples[label][index].record)
                for label in labels
                for index in rng.integers(len(self.examples[label]), size=self.queries_per_class)
            ]
            query_files = {record["file_name"] for _, record in queries if self.disjoint}
            candidates = [
                [e for e in self.examples[label] if e.record["file_name"] not in query_files] for label in labels
            ]
            if all(candidates):
                support = [
                    [examples[i] for i in rng.choice(len(examples), min(shots, len(examples)), replace=False)]
                    for examples in candidates
                ]
                return Task(labels, support, queries)
        raise LabelError(f"{self.name} has too few images to keep the support and the queries of a task apart.")

    def _sample_group(self, rng: np.random.Generator) -> list[int]:
        return list(self.groups.values())[rng.integers(len(self.groups))]


@LOADER_REGISTRY.register()
class Episodes(TrainDataset):
    """Queries are augmented as in Stage I. Support images are resized as in enrollment, and mirrored at random."""

    @configurable
    def __init__(
        self, *, options: LoaderOptions, sampler: TaskSampler, query_mapper: TrainMapper, support_mapper: InputMapper
    ):
        super().__init__(options)
        self.sampler = sampler
        self.query_mapper = query_mapper
        self.support_mapper = support_mapper

    @classmethod
    def from_config(cls, cfg: CfgNode, parts: Sequence[Dataset], model: ONCE) -> dict[str, Any]:
        keys = cfg.DATALOADER.EPISODES
        sampler = TaskSampler(
            Dataset.concatenate(parts),
            classes=keys.CLASSES,
            shots=keys.SHOTS,
            queries_per_class=keys.QUERIES_PER_CLASS,
            min_object_fraction=cfg.DATALOADER.MIN_OBJECT_SHARE,
        )
        return {
            "options": LoaderOptions.from_config(cfg),
            "sampler": sampler,
            "query_mapper": TrainMapper(cfg),
            "support_mapper": InputMapper(cfg, model.backbone.size_divisibility),
        }

    def initialize(self, model: ONCE) -> None:
        fit_background(model, self.support_mapper, self.sampler.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        rng = self.make_rng(index)
        task = self.sampler.sample_task(rng)
        queries = [self.query_mapper(record, rng, target_class=label) for label, record in task.queries]
        return {
            "support": [[self._map_example(example, rng) for example in examples] for examples in task.support],
            "queries": [
                query | {"instances": select_class_targets(query["instances"], torch.tensor(task.classes))}
                for query in queries
            ],
        }

    def _map_example(self, example: Example, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        image, boxes = load_record_image(example.record), example.box[None]
        if rng.random() < 0.5 and self.query_mapper.mirror:
            flip = HFlipTransform(image.shape[1])
            image, boxes = flip.apply_image(image), flip.apply_box(boxes)
        resized, (scaled,) = self.support_mapper.map_with_boxes(image, [boxes])
        return resized, scaled
