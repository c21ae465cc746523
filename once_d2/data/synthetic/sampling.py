"""Random scalars, colors and noise fields."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

Rng = np.random.Generator

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def choose_option[Option](rng: Rng, options: Sequence[Option]) -> Option:
    return options[int(rng.integers(len(options)))]


def choose_subset[Option](rng: Rng, options: Sequence[Option], count: int) -> list[Option]:
    """At most `count` options, without replacement and in random order."""
    return [options[index] for index in rng.permutation(len(options))[:count]]


def sample_log_uniform(rng: Rng, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def sample_color(rng: Rng, is_gray: bool) -> np.ndarray:
    chroma = 0 if is_gray else rng.uniform(5, 70)
    return (rng.uniform(25, 235) + rng.normal(0, chroma, 3)).clip(0, 255)


def sample_contrasting_color(rng: Rng, is_gray: bool, reference: np.ndarray, min_contrast: float = 35) -> np.ndarray:
    """A color whose luma differs from that of `reference` by at least `min_contrast`, which must be under 100."""
    while True:
        color = sample_color(rng, is_gray)
        if abs((color - reference) @ LUMA_WEIGHTS) >= min_contrast:
            return color


def sample_fractal_noise(rng: Rng, side: int, slope: float) -> np.ndarray:
    """A periodic field [side, side] of unit variance, with amplitude proportional to frequency ** -`slope`."""
    frequencies = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)).clip(min=2 / side)
    field = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(side, side))) / frequencies**slope, (side, side))
    return ((field - field.mean()) / field.std()).astype(np.float32)


def sample_smooth_noise(rng: Rng, size: tuple[int, int], cell_count: int) -> np.ndarray:
    """A field [height, width] interpolated from `cell_count` x `cell_count` standard normal values."""
    cells = Image.fromarray(rng.standard_normal((cell_count, cell_count), np.float32))
    return np.asarray(cells.resize(size, Image.Resampling.BICUBIC))


def compute_direction(radians: float) -> np.ndarray:
    return np.array([np.cos(radians), np.sin(radians)])


def to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def to_ink(color: np.ndarray) -> tuple[int, ...]:
    return tuple(color.clip(0, 255).astype(int).tolist())
