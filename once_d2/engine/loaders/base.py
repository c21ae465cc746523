"""What every source of training batches shares, and the registry of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.registry import Registry
from torch.utils.data import DataLoader

from once_d2.errors import ModelError
from once_d2.modeling import ONCE
from once_d2.modeling.objectives import Batch

LOADER_REGISTRY = Registry("ONCE_LOADER")
LOADER_REGISTRY.__doc__ = "Loader classes, built as `cls(cfg, parts: list[Dataset], model)`."


@dataclass(frozen=True)
class LoaderOptions:
    seed: int
    batch_size: int  # Over all processes.
    max_iter: int
    num_workers: int = 0
    pin_memory: bool = False

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        is_cuda = torch.device(cfg.MODEL.DEVICE).type == "cuda"
        return cls(cfg.SEED, cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.MAX_ITER, cfg.DATALOADER.NUM_WORKERS, is_cuda)


class TrainDataset(torch.utils.data.Dataset, ABC):
    """Entry number `iteration * batch_size + offset` is a pure function of the seed, and ranks take offsets in turn.

    So a resumed run sees the same data, and so does a run on any number of processes.
    """

    def __init__(self, options: LoaderOptions):
        if options.batch_size % comm.get_world_size():
            raise ModelError(f"SOLVER.IMS_PER_BATCH must be divisible by the {comm.get_world_size()} processes.")
        self.options = options
        self.start_iter = 0

    @abstractmethod
    def __getitem__(self, index: int) -> dict[str, Any]:
        """An image or a task, as `modeling.objectives` describes them."""

    def initialize(self, model: ONCE) -> None:  # noqa: B027
        """Before the first step, fit the statistics of `model` that are not learned by gradient descent."""

    def finalize(self, model: ONCE) -> None:  # noqa: B027
        """After the last step, refit the statistics that training has outdated."""

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so `start_iter` is read at the first step: trainers make their iterator before they resume.
        size, ranks = self.options.batch_size, comm.get_world_size()
        indices = range(self.start_iter * size + comm.get_rank(), self.options.max_iter * size, ranks)
        # Its own generator keeps DataLoader from drawing on the global one in the middle of that step.
        loader = DataLoader(
            self,
            None,
            sampler=indices,
            num_workers=self.options.num_workers,
            prefetch_factor=max(-(-size // ranks // self.options.num_workers), 2) if self.options.num_workers else None,
            pin_memory=self.options.pin_memory,
            collate_fn=dict,
            generator=torch.Generator(),
        )
        entries = iter(loader)
        while batch := list(islice(entries, size // ranks)):
            yield batch

    def make_rng(self, index: int) -> np.random.Generator:
        """Return the random generator of the entry `index`."""
        return np.random.default_rng([self.options.seed, 1, index])

    def get_shuffled_index(self, index: int, count: int) -> int:
        """Runs through 0 to `count` - 1 in a new order each epoch."""
        epoch, offset = divmod(index, count)
        return int(_get_epoch_order(self.options.seed, epoch, count)[offset])


@lru_cache(2)
def _get_epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
