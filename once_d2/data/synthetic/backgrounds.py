"""One texture per domain, from which each image crops its background."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from .canvas import IMAGE_SIZE, Canvas, Shadow
from .sampling import (
    Rng,
    choose_option,
    compute_direction,
    sample_fractal_noise,
    sample_log_uniform,
    sample_smooth_noise,
    to_image,
    to_ink,
)
from .style import Style

_TEXTURE_SIZE = 640
_PATTERNS = ("smooth", "smooth", "fractal", "fractal", "fractal", "gradient", "stripes", "weave", "tiles", "grain")


class Background:
    def __init__(
        self,
        style: Style,
        patterns: Sequence[str] = _PATTERNS,
        amplitude_range: tuple[float, float] = (3, 24),
        clutter_probability: float = 0.4,
        shadow_probability: float = 0.4,
    ):
        rng = self._rng = style.rng
        field = sample_log_uniform(rng, *amplitude_range) * _sample_pattern(rng, choose_option(rng, patterns))
        chroma = 0 if style.is_gray else 1
        tint = sample_smooth_noise(rng, (_TEXTURE_SIZE, _TEXTURE_SIZE), int(rng.integers(3, 14)))
        channels = [
            to_image(float(level) + field * rng.normal(1, 0.12 * chroma) + tint * rng.normal(0, 5 * chroma))
            for level in style.background_color
        ]
        self._texture = Image.merge("RGB", channels)
        if rng.random() < clutter_probability:
            _draw_clutter(self._texture, style)
        self.shadow = None
        if rng.random() < shadow_probability:
            x, y = rng.uniform(2, 6) * compute_direction(rng.uniform(0, 2 * np.pi))
            self.shadow = Shadow((round(x), round(y)), rng.uniform(0.15, 0.5))

    def create_canvas(self) -> Canvas:
        left, top = self._rng.integers(_TEXTURE_SIZE - IMAGE_SIZE, size=2).tolist()
        image = self._texture.crop((left, top, left + IMAGE_SIZE, top + IMAGE_SIZE))
        if self._rng.random() < 0.5:
            image = image.transpose(Image.Transpose.ROTATE_180)
        return Canvas(image, self.shadow)


def _sample_pattern(rng: Rng, pattern: str) -> np.ndarray:
    """A field [_TEXTURE_SIZE, _TEXTURE_SIZE] of roughly unit variance."""
    size = (_TEXTURE_SIZE, _TEXTURE_SIZE)
    if pattern == "smooth":
        return sample_smooth_noise(rng, size, int(rng.integers(3, 12)))
    slope = rng.uniform(0.9, 1.8) if pattern == "fractal" else rng.uniform(0.2, 0.8)
    noise = np.tile(sample_fractal_noise(rng, _TEXTURE_SIZE // 2, slope), (2, 2))
    if pattern in ("fractal", "grain"):
        return noise
    cosine, sine = compute_direction(choose_option(rng, [0, np.pi / 2, rng.uniform(0, np.pi)])).tolist()
    x = np.arange(_TEXTURE_SIZE, dtype=np.float32) - _TEXTURE_SIZE / 2
    u, v = cosine * x + sine * x[:, None], cosine * x[:, None] - sine * x
    if pattern == "gradient":
        return u / 180 + 0.15 * noise
    if pattern == "tiles":
        period = rng.uniform(40, 150)
        levels = rng.standard_normal((32, 32), np.float32)[(u / period + 16).astype(int), (v / period + 16).astype(int)]
        joints = (np.minimum(u % period, v % period) < rng.uniform(1, 4)).astype(np.float32)
        return 0.6 * levels + choose_option(rng, [-2, 2]) * joints + 0.3 * noise
    frequency = 2 * np.pi / sample_log_uniform(rng, 5, 40 if pattern == "stripes" else 16)
    wave = np.sin(frequency * u + rng.uniform(0, 1.5) * sample_smooth_noise(rng, size, 6))
    if pattern == "weave":
        wave = wave * np.sin(frequency * v)
    return (rng.uniform(1.3, 3) * wave).clip(-1.3, 1.3) + 0.35 * noise


def _draw_clutter(texture: Image.Image, style: Style) -> None:
    """Shapes that no family uses as a class: regions and lines that span the image, open arcs and specks."""
    rng, draw = style.rng, ImageDraw.Draw(texture, "RGBA")

    def sample_ink(opacity: int) -> tuple[int, ...]:
        offset = rng.normal(0, 35) + rng.normal(0, 0 if style.is_gray else 18, 3)
        return (*to_ink(style.background_color + offset), opacity)

    for _ in range(rng.integers(0, 6)):
        angles = rng.uniform(0, 2 * np.pi) + np.arange(4) * np.pi / 2 + rng.normal(0, 0.3, 4)
        corners = rng.uniform(0, _TEXTURE_SIZE, 2) + rng.uniform(280, 420) * np.c_[np.cos(angles), np.sin(angles)]
        draw.polygon(corners.ravel().tolist(), sample_ink(90))
    for _ in range(rng.integers(2, 22)):
        center, offset = rng.uniform(0, _TEXTURE_SIZE, 2), 1000 * compute_direction(rng.uniform(0, np.pi))
        draw.line([*(center - offset), *(center + offset)], sample_ink(190), choose_option(rng, [1, 1, 2, 2, 3, 12]))
    for _ in range(choose_option(rng, [0, 8, 25])):
        corner, start = rng.uniform(0, _TEXTURE_SIZE, 2), rng.uniform(0, 360)
        bounds = [*corner, *(corner + rng.uniform(15, 70, 2))]
        draw.arc(bounds, start, start + rng.uniform(200, 330), sample_ink(130), int(rng.integers(1, 5)))
    for _ in range(choose_option(rng, [0, 40, 200])):
        corner = rng.uniform(0, _TEXTURE_SIZE, 2)
        draw.ellipse([*corner, *(corner + rng.uniform(1, 4, 2))], sample_ink(190))
