"""The shipped models by name, as in `detectron2.model_zoo`. cards/ documents how each was trained."""

import os
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model

from once_d2.checkpoint import FINAL_WEIGHTS, OnceCheckpointer
from once_d2.config import load_config
from once_d2.errors import ModelError
from once_d2.modeling import ONCE

__all__ = ["get", "get_checkpoint_url", "get_config", "get_config_file", "get_trained_config", "list_models"]

DEFAULT_MODEL = "once_dinov2_s"

_DIRECTORY = Path(__file__).parent
# Not in the config files, since a model that is trained from those must detect its base classes itself.
_FALLBACK_MODELS = {"once_dinov2_s": "once_guided_s"}


def list_models() -> list[str]:
    """Return the names of the models that ship with weights."""
    return sorted(path.stem for path in (_DIRECTORY / "weights").glob("*.safetensors"))


def get_config_file(name: str) -> str:
    """Return the path of a config. `name` is relative to configs/, with or without ".yaml"."""
    return _get_shipped_file("configs", name, ".yaml")


def get_checkpoint_url(name: str) -> str:
    """Return the local path of the weights of the model `name`, which are part of the package."""
    return _get_shipped_file("weights", name, ".safetensors")


def get_config(name: str, trained: bool = False) -> CfgNode:
    """Load the config `name`. With `trained`, MODEL.WEIGHTS is the shipped checkpoint."""
    cfg = load_config(get_config_file(name))
    if trained:
        cfg.MODEL.WEIGHTS, cfg.MODEL.ONCE.FALLBACK_MODEL = get_checkpoint_url(name), _FALLBACK_MODELS.get(name, "")
    return cfg


def get_trained_config(model: str | os.PathLike, device: str | torch.device | None = None) -> CfgNode:
    """Load the config of a zoo model or of a training run's directory, with MODEL.WEIGHTS set to its final weights."""
    if isinstance(model, str) and model in list_models():
        cfg = get_config(model, trained=True)
    elif Path(model, "config.yaml").is_file():
        cfg = load_config(Path(model, "config.yaml"))
        cfg.MODEL.WEIGHTS = str(Path(model, FINAL_WEIGHTS))
    else:
        zoo = ", ".join(list_models())
        raise ModelError(f"{model} is neither a zoo model ({zoo}) nor a training run's directory with a config.yaml.")
    if device is not None:
        cfg.MODEL.DEVICE = _validate_device(device)
    return cfg


def get(name: str, trained: bool = False, device: str | None = None) -> ONCE:
    """Build the model `name` in training mode. With `trained`, load the shipped weights and base classes."""
    cfg = get_config(name, trained)
    cfg.MODEL.WEIGHTS = cfg.MODEL.WEIGHTS if trained else ""  # A Stage II config names a Stage I run.
    cfg.MODEL.DEVICE = device or cfg.MODEL.DEVICE
    model = build_model(cfg)
    OnceCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    return model


def _get_shipped_file(directory: str, name: str, suffix: str) -> str:
    path = _DIRECTORY / directory / f"{name.removesuffix('.yaml')}{suffix}"
    if not path.is_file():
        raise ModelError(f"The model zoo has no {directory} for {name!r}; it has {', '.join(list_models())}.")
    return str(path)


def _validate_device(device: str | torch.device) -> str:
    try:
        return str(torch.empty(0, device=device).device)
    except (AssertionError, RuntimeError) as error:
        raise ModelError(f"Cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
