"""The keypoints that a model predicts for one instance."""

from dataclasses import dataclass

from torch import Tensor

from .tiles import Tile


@dataclass(frozen=True)
class KeypointPrediction:
    points: Tensor  # [P, 3]: x and y in the image's pixels, and a score from 0 to 1
    heatmaps: Tensor  # [P, H, W]: each cell's probability
    tile: Tile  # The region of the image that the heatmaps cover.
