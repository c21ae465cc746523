"""Training what follows the backbone on crops of the user's images, and saving the result."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import nn
from tqdm import trange

from once_d2 import model_zoo
from once_d2.checkpoint import OnceCheckpointer
from once_d2.codes import ClassRecord
from once_d2.codes.class_store import ClassParameters
from once_d2.data import Dataset
from once_d2.detector import Detector
from once_d2.engine.muon import Muon
from once_d2.engine.step import run_optimizer_step
from once_d2.errors import LabelError, ModelError
from once_d2.modeling import ONCE
from once_d2.modeling.class_batch import ClassBatch
from once_d2.modeling.objectives import select_class_targets
from once_d2.utils.files import check_directory_is_new, create_directory_atomically

from .crops import Crop, sample_crops
from .ignore_regions import find_ignore_regions

# Both grow with the number of boxes, since a long run on few boxes overfits.
_STEPS_PER_BOX, _MAX_STEPS = 4, 400
_CROPS_PER_BOX, _MAX_CROPS = 8, 800
_CROPS_PER_STEP = 8
_CLASSES_PER_CROP = 3
_ROIS_PER_PAIR = 10
_LEARNING_RATE = 2e-3
_WARMUP_STEPS = 10


def adapt(
    model: str | os.PathLike,
    dataset: Dataset,
    output: str | os.PathLike,
    *,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> None:
    """Write a copy of `model`, fitted to the images of `dataset`, to the new directory `output`.

    The two models open each other's class files, unless the backbone has sub-networks, which are trained too.

    Args:
        model: a name in the model zoo, or a training run's directory.
        steps: by default 4 for each box, up to 400.
    """
    check_directory_is_new(output)
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}.")
    dataset = dataset.filter_annotated()
    box_count = sum(len(record["annotations"]) for record in dataset.records)
    if not box_count:
        raise LabelError(f"{dataset.name} has no box to adapt to.")
    cfg = model_zoo.get_trained_config(model, device)
    cfg.MODEL.ONCE.EXEMPLAR_HEAD.ROIS_PER_PAIR = _ROIS_PER_PAIR
    detector = Detector(cfg)

    with create_directory_atomically(output) as temporary_path, torch.random.fork_rng():
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        images = find_ignore_regions(detector.predictor, dataset)
        crops = sample_crops(detector.predictor, images, min(_CROPS_PER_BOX * box_count, _MAX_CROPS), rng)
        _train_model(detector.model, crops, steps or min(_STEPS_PER_BOX * box_count, _MAX_STEPS), rng)
        _save_model(detector.model, cfg, temporary_path)


@torch.enable_grad()
def _train_model(model: ONCE, crops: Sequence[Crop], steps: int, rng: np.random.Generator) -> None:
    """Train those parameters of the head, the backbone's subnetworks and the code source that require gradients."""
    subnetworks = getattr(model.backbone, "subnetworks", nn.Identity())
    trained = [p for part in (subnetworks, model.head, model.code_source) for p in part.parameters() if p.requires_grad]
    optimizer = Muon(trained, _LEARNING_RATE, nesterov=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / _WARMUP_STEPS, 1 - i / steps))
    fixed_classes: dict[int, ClassParameters] = {}

    def solve_class(record: ClassRecord) -> ClassParameters:
        parameters = fixed_classes.get(id(record)) or model.solver.solve_class("a class", record)
        if not parameters.code.requires_grad:
            fixed_classes[id(record)] = parameters
        return parameters

    model.train()
    for _ in trange(steps, desc="Training", unit="step", disable=None):
        batch = [crops[index] for index in rng.choice(len(crops), min(_CROPS_PER_STEP, len(crops)), replace=False)]
        target_classes = [_sample_target_classes(crop, rng) for crop in batch]
        pairs = [
            (crop, solve_class(crop.classes[label]))
            for crop, labels in zip(batch, target_classes, strict=True)
            for label in labels
        ]
        classes = ClassBatch.stack([parameters for _, parameters in pairs], model.device)
        class_inputs = classes.make_inputs(classes.codes.new_tensor([[crop.scale] for crop, _ in pairs]), None)
        codes = classes.codes.unflatten(0, (len(batch), -1))
        targets = [
            select_class_targets(c.objects, torch.tensor(labels)).to(model.device)
            for c, labels in zip(batch, target_classes, strict=True)
        ]
        features = {
            name: torch.stack([crop.features[name] for crop in batch])
            .to(model.device, torch.float32)
            .permute(0, 3, 1, 2)
            for name in batch[0].features
        }
        losses = model.head.losses(subnetworks(features), model.code_space, codes, targets, class_inputs)
        run_optimizer_step(optimizer, [losses])
        schedule.step()
    model.eval()
    if not all(parameter.isfinite().all() for parameter in trained):
        raise ModelError("Training diverged, so no model was written.")


def _sample_target_classes(crop: Crop, rng: np.random.Generator) -> list[int]:
    """Return the crop's class, followed by random negative classes."""
    negative_classes = [label for label in rng.permutation(len(crop.classes)).tolist() if label != crop.label]
    return [crop.label, *negative_classes[: _CLASSES_PER_CROP - 1]]


def _save_model(model: ONCE, cfg: CfgNode, directory: Path) -> None:
    OnceCheckpointer(model, str(directory)).save_final_weights()
    cfg.MODEL.WEIGHTS = ""
    cfg.MODEL.ONCE.BOX_STYLE = False  # The head has learned the box calibration, which must not be applied twice.
    cfg.MODEL.ONCE.GUIDED_HEAD.TEST_GAINS = [1.0] * len(cfg.MODEL.ONCE.GUIDED_HEAD.TEST_GAINS)  # As it was trained.
    (directory / "config.yaml").write_text(cfg.dump())
