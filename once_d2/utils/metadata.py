"""Reading class names from detectron2's catalogs."""

from collections.abc import Iterable

from detectron2.data import DatasetCatalog, MetadataCatalog

from once_d2.errors import LabelError


def check_registered(dataset_name: str) -> None:
    """Raise LabelError unless `dataset_name` is in the DatasetCatalog."""
    if dataset_name not in DatasetCatalog:
        raise LabelError(
            f"No dataset is registered as {dataset_name!r}. datasets/README.md gives the names and layouts."
        )


def get_class_names(dataset_names: Iterable[str]) -> list[str]:
    """The distinct class names of these datasets, in order. A dataset is loaded only if its metadata lacks them."""
    class_names: list[str] = []
    for name in dataset_names:
        if not MetadataCatalog.get(name).get("thing_classes"):
            check_registered(name)
            DatasetCatalog.get(name)
        class_names += MetadataCatalog.get(name).thing_classes
    return list(dict.fromkeys(class_names))
