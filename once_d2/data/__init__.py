"""Images and labels: reading, registering and augmenting them."""

from .catalog import register_classes, register_dataset, register_labels, register_shots, register_task
from .dataset import Dataset
from .datasets import builtin  # noqa: F401
from .labels import read_labels

__all__ = [
    "Dataset",
    "read_labels",
    "register_classes",
    "register_labels",
    "register_dataset",
    "register_shots",
    "register_task",
]
