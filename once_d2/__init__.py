"""Incremental few-shot detection for detectron2. Importing this package registers its models."""

from importlib.util import find_spec

if find_spec("detectron2") is None:
    raise ModuleNotFoundError(
        "once_d2 needs detectron2, which has no official PyPI release. Install it with "
        "`conda install -c conda-forge detectron2`, or start your command with `./run` in a checkout of once_d2.",
        name="detectron2",
    )

from . import modeling  # noqa: F401
from .config import add_once_config
from .detector import Detector
from .legacy.guided import head  # noqa: F401
from .legacy.training import cached_episodes  # noqa: F401
from .results.result import DetectionResult
from .utils import compat  # noqa: F401
from .utils.process import configure_process

__all__ = ["DetectionResult", "Detector", "add_once_config", "configure_process"]
