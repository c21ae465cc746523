"""Stage I's batches: augmented images with all their boxes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable

from once_d2.data import Dataset
from once_d2.data.dataset import Record, compute_object_fractions, get_boxes_and_classes
from once_d2.data.transforms.augmentation import TrainMapper
from once_d2.data.transforms.input_mapper import InputMapper
from once_d2.errors import LabelError
from once_d2.modeling import ONCE, LevelsNeck

from .background import fit_background, sample_images
from .base import LOADER_REGISTRY, LoaderOptions, TrainDataset


@LOADER_REGISTRY.register()
class Images(TrainDataset):
    @configurable
    def __init__(
        self,
        *,
        options: LoaderOptions,
        dataset: Dataset,
        mapper: TrainMapper,
        min_object_fraction: float = 0.0,
        balanced: bool = False,
        test_mapper: InputMapper | None = None,
        from_scratch: bool = False,
    ):
        """
        Args:
            min_object_fraction: of the image's side. Smaller objects select no image.
            balanced: cycle through the classes and the concepts, with a random image of each.
            test_mapper: for the statistics that are fitted before a run `from_scratch` and after any.
        """
        super().__init__(options)
        self.mapper, self.test_mapper, self.from_scratch = mapper, test_mapper, from_scratch
        self.all_records = dataset.records
        self.records = [
            record for record in dataset.records if (compute_object_fractions(record) >= min_object_fraction).any()
        ]
        if not self.records:
            raise LabelError(f"{dataset.name} has no box that is large enough to train on.")
        self.by_label: dict[int | str, list[Record]] = defaultdict(list)  # A class is a number; a concept is a name.
        for record in dataset.records if balanced else ():
            classes = get_boxes_and_classes(record)[1][compute_object_fractions(record) >= min_object_fraction]
            for label in [*dict.fromkeys(classes.tolist()), *record.get("concepts", ())]:
                self.by_label[label].append(record)
        self.labels = list(self.by_label)

    @classmethod
    def from_config(cls, cfg: CfgNode, parts: Sequence[Dataset], model: ONCE) -> dict[str, Any]:
        dataset = Dataset.concatenate(parts)
        return {
            "options": LoaderOptions.from_config(cfg),
            "dataset": dataset.with_classes(model.learned_codes.names) if model.learned_codes else dataset,
            "mapper": TrainMapper(cfg),
            "min_object_fraction": cfg.DATALOADER.MIN_OBJECT_SHARE,
            "balanced": cfg.DATALOADER.BALANCED,
            "test_mapper": InputMapper(cfg, model.backbone.size_divisibility),
            "from_scratch": not cfg.MODEL.WEIGHTS,
        }

    def initialize(self, model: ONCE) -> None:
        if self.test_mapper and self.from_scratch and isinstance(model.backbone, LevelsNeck):
            model.backbone.fit_semantics(map(model.preprocess, sample_images(self.test_mapper, self.all_records)))

    def finalize(self, model: ONCE) -> None:
        if self.test_mapper:
            fit_background(model, self.test_mapper, self.all_records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        rng, target_class = self.make_rng(index), None
        if self.labels:
            label = self.labels[self.get_shuffled_index(index, len(self.labels))]
            record = self.by_label[label][rng.integers(len(self.by_label[label]))]
            target_class = label if isinstance(label, int) else None
        else:
            record = self.records[self.get_shuffled_index(index, len(self.records))]
        return self.mapper(record, rng, target_class) | {"concepts": record.get("concepts")}
