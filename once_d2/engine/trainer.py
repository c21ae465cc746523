"""detectron2's trainer, with our batches and a resume that continues bit for bit."""

import logging
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, create_ddp_model, hooks
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from once_d2.checkpoint import OnceCheckpointer
from once_d2.data import Dataset
from once_d2.data.checks import check_disjoint
from once_d2.data.labels.coco import MODEL_LABELED
from once_d2.errors import LabelError, ModelError
from once_d2.evaluation import evaluate_model, find_seen_classes
from once_d2.inference.enrollment import reenroll_classes
from once_d2.inference.predictor import Predictor

from . import loaders  # noqa: F401
from .early_stopping import EarlyStopping, StopTraining, Validation, build_keypoint_validation, split_validation_set
from .loaders.base import LOADER_REGISTRY
from .optimizer import build_optimizer
from .step import AccumulatingTrainer

logger = logging.getLogger(__name__)


class OnceTrainer(DefaultTrainer):
    """Call `resume_or_load` before `train`, as with any of detectron2's trainers."""

    def __init__(self, cfg: CfgNode):
        # DefaultTrainer's constructor has no hook for DDP on a CPU, another step or another checkpointer.
        TrainerBase.__init__(self)
        if cfg.SEED < 0:
            raise ModelError("Set SEED to 0 or more: resuming depends on it.")
        if cfg.MODEL.ONCE.FREEZE_EXTRACTOR and not cfg.MODEL.WEIGHTS:
            raise ModelError("A frozen extractor needs MODEL.WEIGHTS: those of a Stage I run.")
        self.cfg = cfg = self.auto_scale_workers(cfg, comm.get_world_size())
        parts = _read_training_data(cfg)
        _read_test_data(cfg, parts)  # Fail before training, not after it.
        self._validation: Validation | None = None
        stopping = cfg.SOLVER.EARLY_STOPPING
        if stopping.PERIOD and stopping.LANDMARKS:
            self._validation = build_keypoint_validation(stopping.LANDMARKS, stopping.IMAGES)
        elif stopping.PERIOD:
            held_out = cfg.MODEL.ONCE.LEARNED.HELD_OUT
            parts, validation_set = split_validation_set(parts, held_out, stopping.IMAGES)
            directory = os.path.join(cfg.OUTPUT_DIR, "inference", "held_out")
            self._validation = partial(_compute_base_ap, validation_set, directory)

        seed_all_rng(cfg.SEED)
        model = self.build_model(cfg)
        optimizer = self.build_optimizer(cfg, model)
        loader = LOADER_REGISTRY.get(cfg.DATALOADER.LOADER)(cfg, parts, model)
        devices = [torch.cuda.current_device()] if model.device.type == "cuda" else None
        self._trainer = AccumulatingTrainer(
            create_ddp_model(model, broadcast_buffers=False, device_ids=devices),
            loader,
            optimizer,
            pass_size=cfg.SOLVER.IMS_PER_PASS,
            amp=cfg.SOLVER.AMP.ENABLED,
        )
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = OnceCheckpointer(model, cfg.OUTPUT_DIR, trainer=weakref.proxy(self))
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.register_hooks(self.build_hooks())

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    def build_hooks(self) -> list[HookBase]:
        timer, scheduler, *savers_and_writers = super().build_hooks()
        once_hooks: list[HookBase] = [hooks.CallbackHook(after_train=_save_if_finished)]
        if self._validation:
            keys = self.cfg.SOLVER.EARLY_STOPPING
            once_hooks.append(EarlyStopping(self._compute_held_out_ap, keys.PERIOD, keys.PATIENCE))
        once_hooks.append(hooks.CallbackHook(after_step=_finalize_if_last))
        return [timer, scheduler, *once_hooks, *savers_and_writers]

    def resume_or_load(self, resume: bool = True) -> None:
        super().resume_or_load(resume)
        self.data_loader.start_iter = self.start_iter
        if self.start_iter == 0:
            self.data_loader.initialize(self.checkpointer.model)

    def train(self) -> None:
        with suppress(StopTraining):
            super().train()

    def run_step(self) -> None:
        # Dropout and the sampled RoIs then depend on the step alone, not on how the run got here.
        torch.manual_seed(np.random.SeedSequence([self.cfg.SEED, self.iter, comm.get_rank()]).generate_state(1)[0])
        super().run_step()

    # detectron2 0.6 leaves the optimizer out of its checkpoints; its main branch uses this key.
    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_trainer": self._trainer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._trainer.load_state_dict(state_dict["_trainer"])

    @classmethod
    def test(cls, cfg: CfgNode, model: torch.nn.Module) -> dict[str, dict[str, float]]:
        """AP and AR on each of DATASETS.TEST, by dataset name. DATASETS.SUPPORT is enrolled temporarily."""
        once: Any = getattr(model, "module", model)
        predictor = Predictor.from_config(cfg, once)
        tests, support = _read_test_data(cfg)
        results = {}
        with inference_context(once):
            classes, novel = once.solve_base_classes(), support.get_annotated_classes() if support else set()
            seen = find_seen_classes(novel, classes)
            if support:
                classes = reenroll_classes(predictor, classes, support)
            for index, (name, dataset) in enumerate(zip(cfg.DATASETS.TEST, tests, strict=True)):
                scores = evaluate_model(
                    predictor, classes, dataset, os.path.join(cfg.OUTPUT_DIR, "inference", str(index))
                )
                if comm.is_main_process():
                    logger.info("On %s:\n%s", name, scores.format_table(novel, seen))
                    results[name] = scores.flatten(novel, seen)
        return results

    def _compute_held_out_ap(self) -> float:
        assert self._validation is not None
        return self._validation(Predictor.from_config(self.cfg, self.checkpointer.model))


def _compute_base_ap(dataset: Dataset, output_directory: str, predictor: Predictor) -> float:
    with inference_context(predictor.model):
        return evaluate_model(predictor, predictor.model.solve_base_classes(), dataset, output_directory).mean()["AP"]


def _finalize_if_last(trainer: OnceTrainer) -> None:
    if trainer.iter + 1 == trainer.max_iter:
        trainer.data_loader.finalize(trainer.checkpointer.model)


def _save_if_finished(trainer: OnceTrainer) -> None:
    if trainer.iter >= trainer.max_iter:
        if trainer.max_iter < trainer.cfg.SOLVER.MAX_ITER:  # Stopped early, so no step was known to be the last.
            trainer.data_loader.finalize(trainer.checkpointer.model)
        trainer.checkpointer.save_final_weights()


def _read_training_data(cfg: CfgNode) -> list[Dataset]:
    if not cfg.DATASETS.TRAIN:
        raise ModelError("DATASETS.TRAIN is empty. Name a dataset there, or give --train-labels.")
    parts = [Dataset.from_catalog(name) for name in cfg.DATASETS.TRAIN]
    for part in parts:
        if not (classes := part.get_annotated_classes()):
            raise LabelError(f"{part.name} has no box to train on.")
        if not cfg.DATASETS.ALLOW_MODEL_LABELS and any(MODEL_LABELED in record for record in part.records):
            raise LabelError(
                f"{part.name} is model-labeled, and those models have seen boxes of the novel classes. "
                "If this model holds no class out, set DATASETS.ALLOW_MODEL_LABELS to True."
            )
        boxes = sum(len(record["annotations"]) for record in part.records)
        logger.info("%s has %d boxes of %d classes in %d images", part.name, boxes, len(classes), len(part.records))
    return parts


def _read_test_data(cfg: CfgNode, training: Sequence[Dataset] = ()) -> tuple[list[Dataset], Dataset | None]:
    tests = [Dataset.from_catalog(name) for name in cfg.DATASETS.TEST]
    support = Dataset.from_catalog(cfg.DATASETS.SUPPORT) if tests and cfg.DATASETS.SUPPORT else None
    for test in () if cfg.DATASETS.ALLOW_OVERLAP else tests:
        if support:
            check_disjoint(support, test)
        for part in training:
            check_disjoint(part, test, "training")
    return tests, support
