"""The optimizers that SOLVER.OPTIMIZER names."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver.build import maybe_add_gradient_clipping

from once_d2.errors import ModelError

from .muon import Muon

# Their rows are filters of unrelated classes or kinds, which Muon would force apart.
_NOT_LAYERS = ("learned_codes.", "concept_branch.", "code_source.", "head.offsets.")


def build_optimizer(cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
    """Return the optimizer for the trainable parameters of `model`, with SOLVER.CLIP_GRADIENTS applied."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not trained:
        raise ModelError("There is nothing to train: the extractor is frozen and the code source has no parameters.")
    layers = {name for name, parameter in trained.items() if parameter.ndim > 1 and not name.startswith(_NOT_LAYERS)}
    groups: list[dict[str, Any]] = [
        {"params": [p for name, p in trained.items() if name in layers], "weight_decay": cfg.SOLVER.WEIGHT_DECAY},
        {
            "params": [p for name, p in trained.items() if name not in layers],
            "weight_decay": cfg.SOLVER.WEIGHT_DECAY_NORM,
            "use_fallback": True,  # Muon hands these to AdamW.
        },
    ]
    optimizer: torch.optim.Optimizer
    if cfg.SOLVER.OPTIMIZER == "muon":
        optimizer = Muon(groups, cfg.SOLVER.BASE_LR, nesterov=True)
    elif cfg.SOLVER.OPTIMIZER == "adam":
        optimizer = torch.optim.AdamW(groups, cfg.SOLVER.BASE_LR)
    else:
        raise ModelError(f"SOLVER.OPTIMIZER must be adam or muon, got {cfg.SOLVER.OPTIMIZER!r}.")

    clipping = cfg.SOLVER.CLIP_GRADIENTS
    if not (clipping.ENABLED and clipping.FULL_MODEL):
        return maybe_add_gradient_clipping(cfg, optimizer)
    if clipping.CLIP_TYPE != "norm":
        raise ModelError(f"SOLVER.CLIP_GRADIENTS.FULL_MODEL needs the CLIP_TYPE 'norm', got {clipping.CLIP_TYPE!r}.")

    def clip_global_norm(*_: Any) -> None:
        torch.nn.utils.clip_grad_norm_(trained.values(), clipping.CLIP_VALUE, clipping.NORM_TYPE)

    optimizer.register_step_pre_hook(clip_global_norm)
    return optimizer
