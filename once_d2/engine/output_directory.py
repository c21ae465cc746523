"""Keeping a training run from replacing a model or a config that is already in its OUTPUT_DIR."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from once_d2.checkpoint import FINAL_WEIGHTS
from once_d2.errors import ModelError
from once_d2.utils.files import write_atomically

_CONFIG = "config.yaml"
_MAY_CHANGE_ON_RESUME = ("MODEL.WEIGHTS", "MODEL.DEVICE", "MODEL.ONCE.PRECISION", "MODEL.ONCE.RUNTIME")


def check_output_directory(output_directory: str, *, resume: bool) -> None:
    """A directory with only the logs and config of a run that failed before its first checkpoint may be reused."""
    directory = Path(output_directory)
    if (directory / "last_checkpoint").exists():
        if resume:
            return
        raise FileExistsError(f"{directory} holds a training run. Add --resume, or choose another OUTPUT_DIR.")
    protected = [directory / FINAL_WEIGHTS, directory / "model_final.pth"]
    if not resume:
        protected += directory.glob("model_*.pth")
    if not (directory / "log.txt").exists():  # So the config is not that of a failed run.
        protected.append(directory / _CONFIG)
    if existing := next((path for path in protected if path.exists()), None):
        raise FileExistsError(
            f"{existing} exists already, with no checkpoint to resume from, and is never overwritten. "
            "Choose another OUTPUT_DIR."
        )


def check_resumed_config(cfg: CfgNode) -> None:
    """The MODEL keys must be those that the checkpoint in OUTPUT_DIR was trained with."""
    path = Path(cfg.OUTPUT_DIR, _CONFIG)
    if not (path.exists() and path.with_name("last_checkpoint").exists()):
        return
    try:
        saved = dict(_flatten_keys(yaml.safe_load(path.read_bytes())["MODEL"], "MODEL"))
    except (yaml.YAMLError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"Cannot resume: {path} is not a training run's config.") from error
    for key, value in _flatten_keys(yaml.safe_load(cfg.dump())["MODEL"], "MODEL"):
        if key not in _MAY_CHANGE_ON_RESUME and saved.get(key, value) != value:
            raise ModelError(
                f"Cannot resume: {key} is {value!r}, but {saved[key]!r} in {path}. Choose another OUTPUT_DIR."
            )


def save_config(cfg: CfgNode) -> None:
    """Write config.yaml to OUTPUT_DIR."""
    write_atomically(Path(cfg.OUTPUT_DIR, _CONFIG), cfg.dump().encode())


def _flatten_keys(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from _flatten_keys(value, f"{prefix}.{key}")
        else:
            yield f"{prefix}.{key}", value
