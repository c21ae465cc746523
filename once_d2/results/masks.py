"""Instance masks whose memory depends on the objects' sizes, not on the image's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from detectron2.structures import BitMasks, RotatedBoxes
from torch import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class CroppedMasks:
    """N masks, each stored as a crop. As a field of `Instances`, it is indexed like a bool tensor [N, H, W].

    Iteration and an integer index give full-image masks [H, W], one at a time. `np.asarray` gives all of them.
    """

    crops: Sequence[np.ndarray]  # Each is bool [h, w].
    offsets: np.ndarray  # int64 [N, 2]: x and y of each crop's top-left pixel in the image.
    image_size: tuple[int, int]  # Height and width.

    def __len__(self) -> int:
        return len(self.crops)

    def __repr__(self) -> str:
        return f"CroppedMasks(num_instances={len(self)})"

    def __getitem__(self, index: Any) -> Any:
        indices = torch.arange(len(self))[index]
        if indices.ndim:
            crops = [self.crops[each] for each in indices.tolist()]
            return CroppedMasks(crops, self.offsets[indices.numpy()], self.image_size)
        (x, y), crop = self.offsets[int(indices)], self.crops[int(indices)]
        mask = np.zeros(self.image_size, bool)
        mask[y : y + crop.shape[0], x : x + crop.shape[1]] = crop
        return torch.from_numpy(mask)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_bitmasks().tensor.numpy(), dtype)

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Concatenate masks of one image. `Instances.cat` calls this."""
        crops = [crop for part in parts for crop in part.crops]
        return cls(crops, np.concatenate([part.offsets for part in parts]), parts[0].image_size)

    def to_bitmasks(self) -> BitMasks:
        """Full-image masks, which take N x H x W bytes."""
        masks = torch.zeros(len(self), *self.image_size, dtype=torch.bool)
        for index, mask in enumerate(self):
            masks[index] = mask
        return BitMasks(masks)

    def compute_areas(self) -> Tensor:
        """int64 [N]: the number of pixels in each mask."""
        return torch.tensor([np.count_nonzero(crop) for crop in self.crops], dtype=torch.int64)

    def compute_polygons(self) -> list[list[list[float]]]:
        """For each mask, one polygon x, y, x, y, ... in image pixels for each connected part, as in COCO.

        A hole is joined to its part's outline by a cut of zero width.
        """
        from .contours import trace_polygons  # Shapely is an extra.

        return [trace_polygons(crop, offset) for crop, offset in zip(self.crops, self.offsets, strict=True)]

    def compute_rotated_boxes(self) -> RotatedBoxes:
        """Each mask's minimum-area rectangle: center x, center y, width, height and angle.

        The width is the longer side. Its angle is counterclockwise from the x axis, from -90 to 90 degrees.
        """
        from .contours import fit_rotated_box

        rows = [fit_rotated_box(crop, offset) for crop, offset in zip(self.crops, self.offsets, strict=True)]
        return RotatedBoxes(torch.tensor(rows))
