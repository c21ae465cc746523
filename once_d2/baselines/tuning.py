"""What the baselines share: they learn new classes by gradient steps on the whole trainable network."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode

from once_d2.data import Dataset
from once_d2.data.dataset import compute_object_fractions
from once_d2.engine.loaders.base import LoaderOptions
from once_d2.engine.step import run_optimizer_step
from once_d2.errors import ModelError
from once_d2.modeling import ONCE
from once_d2.modeling.objectives import Batch
from once_d2.protocols import Learner

_CODE_LR_MULTIPLIER = 10  # New codes are further from convergence than the network.
_BASE_IMAGES_PER_SUPPORT_IMAGE = 3  # In joint training, where the support is repeated to reach this ratio.


@dataclass(frozen=True)
class TuningOptions:
    steps: int = 100  # For each update, however many classes it adds.
    learning_rate: float | None = None  # Adam's. By default the baseline's own.
    batch_size: int = 8  # Images in a step.


def fine_tune_model(model: ONCE, batches: Iterable[Batch], learning_rate: float) -> None:
    """One Adam step on each batch. BatchNorm keeps its statistics, as is usual with so few images."""
    code_parameters = list(model.learned_codes.parameters()) if model.learned_codes else []
    network = [parameter for name, parameter in model.named_parameters() if not name.startswith("learned_codes.")]
    optimizer = torch.optim.Adam(network, learning_rate)
    optimizer.add_param_group({"params": code_parameters, "lr": _CODE_LR_MULTIPLIER * learning_rate})
    model.train().backbone.eval()
    optimizer.zero_grad()
    for batch in batches:
        run_optimizer_step(optimizer, [model(batch)])


class Baseline(Learner, ABC):
    changes_network = True
    learning_rate = 1e-3

    def __init__(self, cfg: CfgNode, tuning: TuningOptions):
        if cfg.MODEL.ONCE.HEAD != "LinearHead":
            raise ModelError(f"The baselines need the paper's network, and this model has a {cfg.MODEL.ONCE.HEAD}.")
        cfg = cfg.clone()
        cfg.MODEL.ONCE.FREEZE_EXTRACTOR, cfg.VIS_PERIOD = False, 0
        super().__init__(cfg)
        self.tuning = tuning
        if tuning.learning_rate is not None:
            self.learning_rate = tuning.learning_rate

    @abstractmethod
    def learn(self, support: Dataset, training_data: Dataset, options: LoaderOptions) -> None:
        """Add the classes of `support`, by training on `training_data`."""

    def add_classes(self, support: Dataset, seed: int) -> None:
        self.learn(support, support, LoaderOptions(seed, self.tuning.batch_size, self.tuning.steps))

    def add_classes_jointly(self, support: Dataset, seed: int, steps: int) -> None:
        base, min_fraction = self.load_base_dataset(), self.cfg.DATALOADER.MIN_OBJECT_SHARE
        base = base.with_records(
            [record for record in base.records if (compute_object_fractions(record) >= min_fraction).any()]
        )
        repeats = max(len(base.records) // (_BASE_IMAGES_PER_SUPPORT_IMAGE * len(support.records)), 1)
        self.learn(
            support,
            Dataset.concatenate([base] + [support] * repeats),
            LoaderOptions(seed, self.tuning.batch_size, steps),
        )

    def load_base_dataset(self) -> Dataset:
        """Return the datasets in DATASETS.TRAIN, concatenated."""
        return Dataset.concatenate([Dataset.from_catalog(name) for name in self.cfg.DATASETS.TRAIN])
