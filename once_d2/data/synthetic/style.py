"""The input and the output of a domain family."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .canvas import Canvas
from .sampling import Rng, choose_option, sample_color, sample_contrasting_color


@dataclass(frozen=True)
class Style:
    """The parameters that every family shares."""

    rng: Rng
    class_count: int  # An upper bound: a family may have fewer distinguishable classes.
    is_gray: bool
    background_color: np.ndarray
    variation: float  # Between instances of a class, from 0 (identical) to 1.

    def sample_foreground_color(self, min_contrast: float = 35) -> np.ndarray:
        return sample_contrasting_color(self.rng, self.is_gray, self.background_color, min_contrast)


@dataclass(frozen=True)
class Domain:
    class_count: int
    # Draws one image with the given labels. Instances labeled `class_count` or above are distractors.
    render: Callable[[list[int]], Canvas]
    max_blur: float = 1.3  # Gaussian sigma in pixels.
    max_noise: float = 8.0  # Standard deviation in gray levels.
    lighting_range: float = 0.2  # Maximum relative change of exposure between images.
    speckle: float = 0.0  # Standard deviation of multiplicative noise.


def sample_style(rng: Rng) -> Style:
    is_gray = rng.random() < 0.22
    class_count = choose_option(rng, [1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 6, 6, 7, 8])
    variation = choose_option(rng, [0.0, 0.15, 0.3, 0.5, 0.75, 1.0])
    return Style(rng, class_count, is_gray, 0.85 * sample_color(rng, is_gray) + 19, variation)
