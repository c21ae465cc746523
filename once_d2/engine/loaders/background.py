"""Label-free feature statistics of the training images, at their test-time size."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from detectron2.evaluation import inference_context
from torch import Tensor

from once_d2.data.dataset import Record, load_record_image
from once_d2.data.transforms.input_mapper import InputMapper
from once_d2.modeling import ONCE

_IMAGE_COUNT = 300


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(len(items), max_count), dtype=int)]


def sample_images(mapper: InputMapper, records: Sequence[Record]) -> Iterator[Tensor]:
    """Yield uint8 images [3, H, W] at their test-time size."""
    return (mapper(load_record_image(record))["image"] for record in sample_evenly(records, _IMAGE_COUNT))


@torch.no_grad()
def fit_background(model: ONCE, mapper: InputMapper, records: Sequence[Record]) -> None:
    """Fit `model.code_space` to a sample of `records`."""
    with inference_context(model):
        maps = map(model.extract_features, sample_images(mapper, records))
        model.code_space.fit(map(model.code_space.get_cells, maps))
