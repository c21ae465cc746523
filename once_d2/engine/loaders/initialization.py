"""Setting the parts of an exemplar model that are measured or copied before training, rather than learned."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm

from once_d2.codes import ClassRecord
from once_d2.codes.descriptors import ImageMaps
from once_d2.codes.prototype import compute_object_statistics
from once_d2.codes.space import pool_boxes
from once_d2.data import Dataset
from once_d2.data.dataset import Record, get_boxes_and_classes, get_non_crowd_annotations, load_record_image
from once_d2.errors import ModelError
from once_d2.modeling import ONCE, ExemplarHead
from once_d2.structures.box_ops import compute_area
from once_d2.structures.tiles import to_tensor

from .background import sample_evenly

logger = logging.getLogger(__name__)

_STATISTICS_IMAGES = 512  # Enough for a covariance of a few hundred channels.
_BOXES_PER_BASE_CLASS = 100  # Images are added until each class has this many.
_BATCH_SIZE = 16
# The localization networks' names in a guided head, and in an exemplar head.
_GUIDED_PREFIXES = {
    "image_cues.": "image_encoder.cell_encoder.",
    "locator.": "proposal_network.locator.",
    "refiner.": "proposal_network.refiner.",
}


def copy_matching_weights(model: ONCE, path: str) -> None:
    """Copy the head's tensors from a weights file, except those of another shape, such as another backbone's."""
    try:
        stored = {key.removeprefix("head."): value for key, value in load_file(path).items()}
    except (SafetensorError, OSError) as error:
        raise ModelError(f"Cannot read MODEL.ONCE.EXEMPLAR_HEAD.INITIAL_WEIGHTS {path}: {error}") from error
    state = model.head.state_dict()
    for old, new in _GUIDED_PREFIXES.items():
        stored |= {new + key.removeprefix(old): value for key, value in stored.items() if key.startswith(old)}
    matching = {key: stored[key] for key in state if key in stored and stored[key].shape == state[key].shape}
    if not matching:
        raise ModelError(f"MODEL.ONCE.EXEMPLAR_HEAD.INITIAL_WEIGHTS {path} has no tensor of an ExemplarHead.")
    model.head.load_state_dict(matching, strict=False)
    logger.info("Not copied from %s: %s", path, sorted(state.keys() - matching.keys()))


@torch.no_grad()
def fit_training_statistics(model: ONCE, dataset: Dataset, side: int) -> None:
    """Set the base classes, and any feature statistics that the weights lack. Images are resized to `side` pixels."""
    assert isinstance(model.head, ExemplarHead)
    feature_stats, whitening = model.code_space, model.head.image_encoder.whitening
    sample = sample_evenly(dataset.records, _STATISTICS_IMAGES)
    if not feature_stats.is_fitted:
        feature_stats.fit(maps.cells[:, -1] for maps in _extract_maps(model, sample, side))
    if not whitening.mean.any():
        whitening.fit(maps.cells for maps in _extract_maps(model, sample, side))

    records, objects, areas, labels = _select_base_records(dataset), [], [], []
    cell_maps = (cells for maps in _extract_maps(model, records, side) for cells in maps.cells[:, -1])
    for record, cells in zip(records, cell_maps, strict=True):
        (pixel_boxes, classes), cell_count = get_boxes_and_classes(record), side // feature_stats.stride
        boxes = cells.new_tensor(pixel_boxes * cell_count / np.tile([record["width"], record["height"]], 2))
        objects.append(pool_boxes(cells.unflatten(0, (cell_count, cell_count)), boxes))
        areas.append(compute_area(boxes))
        labels += classes.tolist()
    all_objects, all_areas, base_classes = torch.cat(objects), torch.cat(areas), {}
    for label in sorted(set(labels)):
        indices = np.flatnonzero(np.array(labels) == label)
        statistics = compute_object_statistics(
            all_objects[indices], all_areas[indices], all_areas.new_ones(len(indices)), feature_stats
        )
        base_classes[dataset.class_names[label]] = ClassRecord(model.solver.default_source, len(indices), statistics)
    model.code_book.records = base_classes


def _select_base_records(dataset: Dataset) -> list[Record]:
    counts: Counter[int] = Counter()
    selected = []
    for record in dataset.records:
        labels = [annotation["category_id"] for annotation in get_non_crowd_annotations(record)]
        if any(counts[label] < _BOXES_PER_BASE_CLASS for label in labels):
            counts.update(labels)
            selected.append(record)
    return selected


def _extract_maps(model: ONCE, records: Sequence[Record], side: int) -> Iterator[ImageMaps]:
    def load_view(record: Record) -> Tensor:
        image = Image.fromarray(load_record_image(record))
        return to_tensor(np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)))

    with ThreadPoolExecutor() as executor:
        for batch in batched(tqdm(records, "Measuring", unit="image", disable=None), _BATCH_SIZE, strict=False):
            yield ImageMaps.from_features(model.extract_features(*executor.map(load_view, batch)))
