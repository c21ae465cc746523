"""Stopping before a model overfits the base classes (the paper's footnote 5)."""

import logging
import os
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from once_d2.codes.class_store import get_codes
from once_d2.data import Dataset
from once_d2.data.catalog import get_split_name
from once_d2.errors import LabelError
from once_d2.evaluation.keypoint_inference import KeypointClassEvaluator
from once_d2.inference.enrollment import enroll_dataset
from once_d2.inference.predictor import Predictor

logger = logging.getLogger(__name__)

Validation = Callable[[Predictor], float]

_BEST_CHECKPOINT = "model_best.pth"
_VALIDATION_SHOTS = 5


class StopTraining(BaseException):
    """Not an Exception, which detectron2's loop would log as a failure."""


def split_validation_set(
    parts: Sequence[Dataset], classes: Collection[str], count: int
) -> tuple[list[Dataset], Dataset]:
    """Return `parts` without `count` images of `classes`, at most half of them, and a dataset of those images."""
    candidates = Dataset.concatenate(parts).select_classes(classes).filter_annotated()
    by_file = {record["file_name"]: record for record in candidates.records}
    validation_files = set(random.Random(0).sample(list(by_file), min(count, len(by_file) // 2)))
    if not validation_files:
        raise LabelError(
            f"Early stopping needs images of MODEL.ONCE.LEARNED.HELD_OUT, {list(classes)}, and {candidates.name} has "
            "too few. Name some of its classes there, or empty it and set SOLVER.EARLY_STOPPING.PERIOD to 0."
        )
    remaining = [
        part.with_records([r for r in part.records if r["file_name"] not in validation_files]) for part in parts
    ]
    return remaining, candidates.with_records([record for name, record in by_file.items() if name in validation_files])


def build_keypoint_validation(task: str, count: int) -> Validation:
    """The OKS AP on `count` test images of the task's validation keypoints, enrolled from its training images."""
    support = Dataset.from_catalog(get_split_name(task, "train_val_points")).sample(_VALIDATION_SHOTS, seed=0)
    images = Dataset.from_catalog(get_split_name(task, "test_val")).filter_annotated()
    evaluator = KeypointClassEvaluator(
        images.with_records(random.Random(0).sample(images.records, min(count, len(images.records))))
    )

    def compute_metric(predictor: Predictor) -> float:
        with inference_context(predictor.model):
            return evaluator.evaluate(predictor, [get_codes(enroll_dataset(predictor, {}, support))])[0]["AP"]

    return compute_metric


class EarlyStopping(HookBase):
    """Ends the run after `patience` evaluations without a better metric, and restores the best weights."""

    def __init__(self, compute_metric: Callable[[], float], period: int, patience: int):
        """`compute_metric` runs on every process every `period` steps; the main process's value is used."""
        self._compute_metric, self._period, self._patience = compute_metric, period, patience
        self._best, self._best_iter = -1.0, 0

    def after_step(self) -> None:
        trainer, step_count = self.trainer, self.trainer.iter + 1
        if step_count % self._period and step_count < trainer.max_iter:
            return
        model, path = trainer.checkpointer.model, os.path.join(trainer.cfg.OUTPUT_DIR, _BEST_CHECKPOINT)
        metric = comm.all_gather(self._compute_metric())[0]
        trainer.storage.put_scalar("held_out/AP", metric, smoothing_hint=False)
        if metric >= self._best:
            self._best, self._best_iter = metric, step_count
            if comm.is_main_process():
                torch.save({"model": model.state_dict()}, f"{path}.tmp")
                os.replace(f"{path}.tmp", path)
        logger.info("Held-out AP is %.2f; the best is %.2f, after %d steps", metric, self._best, self._best_iter)
        comm.synchronize()
        if step_count == trainer.max_iter or step_count - self._best_iter >= self._patience * self._period:
            trainer.checkpointer.load(path, checkpointables=[])
            if step_count < trainer.max_iter:
                trainer.iter = trainer.max_iter = step_count  # As after a whole run, so that the other hooks finish it.
                raise StopTraining

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "best_iter": self._best_iter}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best, self._best_iter = state_dict["best"], state_dict["best_iter"]
