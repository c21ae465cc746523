"""Differences between builds of detectron2 and its dependencies."""

import os
from typing import Any

from detectron2 import _C
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager
from safetensors.torch import load_file

HAS_FAST_COCO_EVAL = hasattr(_C, "COCOevalEvaluateImages")

# conda-forge's iopath makes this same change itself when the first file is opened, but after printing a traceback.
if hasattr(PathManager, "set_logging"):
    PathManager.set_logging(False)

_load_pickled = DetectionCheckpointer._load_file


def _load_any(checkpointer: DetectionCheckpointer, filename: str) -> dict[str, Any]:
    if os.fspath(filename).endswith(".safetensors"):
        return {"model": load_file(filename)}
    return _load_pickled(checkpointer, filename)


# DefaultPredictor and DefaultTrainer hard-code this class, and it cannot read the format that our weights come in.
DetectionCheckpointer._load_file = _load_any
