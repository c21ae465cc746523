"""A frozen backbone's features for one view of a list of images, kept on disk."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.layers import ShapeSpec
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from once_d2.data.dataset import Record, load_record_image
from once_d2.structures.tiles import to_tensor

from .views import View

_LAYOUT = "int8 cells with an fp32 scale, version 1"


def compute_images_digest(records: Sequence[Record]) -> str:
    """A digest of the files' contents, sizes and order; not of their names, so that a moved dataset keeps its cache."""
    digest = hashlib.sha256()
    for record in records:
        content = hashlib.sha256(Path(record["file_name"]).read_bytes()).hexdigest()
        digest.update(f"{content} {record['height']} {record['width']}".encode())
    return digest.hexdigest()


class FeatureCache:
    """Int8 features. Boxes play no part, so runs on different classes of the same images share it."""

    def __init__(
        self,
        root: str | os.PathLike,
        *,
        images_digest: str,
        backbone_name: str,
        shapes: Mapping[str, ShapeSpec],
        view: View,
    ):
        key = hashlib.sha256(repr((_LAYOUT, images_digest, backbone_name, list(shapes), view)).encode()).hexdigest()
        self.directory = Path(root).expanduser() / key[:24]
        self.view = view
        self._names = list(shapes)
        fields = []
        for name, shape in shapes.items():
            grid = (view.height // shape.stride, view.width // shape.stride)
            fields += [(name, "i1", (*grid, shape.channels)), (f"{name}_scale", "f4", (*grid, 1))]
        self._entry = np.dtype(fields)

    def fill(self, records: Sequence[Record], extract: Callable[[Tensor], Mapping[str, Tensor]]) -> None:
        """Run `extract` (uint8 [3, H, W] to maps [1, D, h, w]) on the images that are not cached yet."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / "lock"), open(self.directory / "features", "ab") as file:
            # Entries are of one size, so the length says how far an interrupted run got.
            done = file.tell() // self._entry.itemsize
            file.truncate(done * self._entry.itemsize)
            if done == len(records):
                return
            label = f"Caching view {self.view.index}"
            for index in tqdm(range(done, len(records)), label, len(records), initial=done, unit="image", disable=None):
                image = load_record_image(records[index])
                image = self.view.transform(index, *image.shape[:2]).apply_image(image)
                file.write(self._quantize(extract(to_tensor(image))).tobytes())

    def read(self, index: int) -> dict[str, Tensor]:
        """One image's fp32 maps [1, D, h, w], channels-last in memory."""
        entry = np.fromfile(self.directory / "features", self._entry, count=1, offset=index * self._entry.itemsize)
        cells = {name: torch.from_numpy(entry[name][0]).float() for name in self._names}
        scales = {name: torch.from_numpy(entry[f"{name}_scale"][0]) for name in self._names}
        return {name: cells[name].mul_(scales[name])[None].permute(0, 3, 1, 2) for name in self._names}

    def _quantize(self, features: Mapping[str, Tensor]) -> np.ndarray:
        entry = np.empty((), self._entry)
        for name in self._names:
            cells = features[name][0].permute(1, 2, 0)
            scale = cells.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
            entry[name] = (cells / scale).round().to("cpu", torch.int8).numpy()
            entry[f"{name}_scale"] = scale.cpu().numpy()
        return entry
