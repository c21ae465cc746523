"""The optimizer step, with gradient accumulation and mixed precision on any device."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from once_d2.modeling.objectives import Batch, get_queries
from once_d2.utils.precision import get_amp_dtype


def run_optimizer_step(
    optimizer: torch.optim.Optimizer, passes: Iterable[Mapping[str, Tensor]], scaler: torch.amp.GradScaler | None = None
) -> dict[str, Tensor]:
    """Accumulate the gradients of each pass's named losses, step `optimizer`, and return the summed losses.

    `passes` may be lazy: each is back-propagated before the next is computed.
    """
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    totals: dict[str, Tensor] = {}
    for losses in passes:
        scaler.scale(torch.stack([loss.float() for loss in losses.values()]).sum()).backward()
        totals |= {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return totals


class AccumulatingTrainer(SimpleTrainer):
    def __init__(
        self, model: nn.Module, loader: Iterable[Batch], optimizer: torch.optim.Optimizer, *, pass_size: int, amp: bool
    ):
        """`pass_size` is the maximum number of images or tasks in one forward pass of a process; 0 is no limit."""
        super().__init__(model, loader, optimizer)
        self.pass_size = pass_size
        device = next(model.parameters()).device
        self._autocast = torch.autocast(device.type, get_amp_dtype(device), enabled=amp)
        self.grad_scaler = torch.amp.GradScaler(device.type, enabled=amp and get_amp_dtype(device) == torch.float16)

    def run_step(self) -> None:
        start = time.perf_counter()
        batch = next(self._data_loader_iter)
        data_time = time.perf_counter() - start

        losses = run_optimizer_step(self.optimizer, self._compute_pass_losses(batch), self.grad_scaler)
        self._write_metrics(losses, data_time)  # Last, since it synchronizes a GPU.

    def _compute_pass_losses(self, batch: Batch) -> Iterator[dict[str, Tensor]]:
        # A pass's losses are means over its objects. With these weights they sum to the mean over the whole batch.
        objects_per_rank = max(sum(comm.all_gather(_count_objects(batch))), 1) / comm.get_world_size()
        size = self.pass_size or len(batch)
        for start in range(0, len(batch), size):
            part = batch[start : start + size]
            weight = max(_count_objects(part), 1) / objects_per_rank
            defers_sync = start + size < len(batch) and isinstance(self.model, DistributedDataParallel)
            with self.model.no_sync() if defers_sync else nullcontext():  # It spans the backward pass too.
                with self._autocast:
                    losses = self.model(part)
                yield {name: weight * loss for name, loss in losses.items()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"grad_scaler": self.grad_scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict.get("grad_scaler"):
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])


def _count_objects(batch: Batch) -> int:
    """A view group counts as one."""
    return len(batch) if "views" in batch[0] else sum(len(query["instances"]) for query in get_queries(batch))
