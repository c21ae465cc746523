"""Deriving the instances of a class from its sprite."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from .canvas import Patch
from .sampling import Rng, choose_option, to_image
from .sprites import deform_sprite
from .style import Style

_MIN_SIZE, _MAX_SIZE = 12, 300
_VARIANT_COUNT = 4


@dataclass(frozen=True)
class Jitter:
    """Differences between the instances of a class."""

    rotation: float  # Maximum, in degrees.
    scale: float  # Maximum absolute log ratio.
    distortion: float  # Maximum shear and log aspect ratio.
    deformation: float  # The `amount` of `deform_sprite`.
    color: float  # Maximum relative change of brightness; each channel varies by half as much.
    random_tint: bool = False  # Whether each instance is multiplied by a random color.


def sample_jitter(style: Style) -> Jitter:
    rotation, variation = choose_option(style.rng, [0, 4, 25, 180, 180]), style.variation
    return Jitter(rotation, 0.45 * variation, 0.14 * variation, 0.045 * variation, 0.12 * variation)


class SpriteClass:
    def __init__(self, style: Style, sprite: Image.Image, size: float, jitter: Jitter):
        """`size` is the median length of an instance's longer side, in pixels."""
        self.size, self.is_wide = size, sprite.width > sprite.height
        self._style, self._jitter = style, jitter
        sprites = [sprite]
        if jitter.deformation > 0.008:
            sprites += [deform_sprite(sprite, style.rng, jitter.deformation) for _ in range(_VARIANT_COUNT - 1)]
        self._variants = [each.convert("RGBa") for each in sprites]

    def sample_rotation(self) -> float:
        return float(np.radians(self._jitter.rotation * self._style.rng.uniform(-1, 1)))

    def sample_patch(self, radians: float) -> Patch:
        rng, jitter = self._style.rng, self._jitter
        sprite = choose_option(rng, self._variants)
        log_scale, log_aspect, shear, brightness = rng.uniform(-1, 1, 4)
        size = min(max(self.size * np.exp(jitter.scale * log_scale), _MIN_SIZE), _MAX_SIZE)
        extent = np.array(sprite.size) * size / max(sprite.size) * [np.exp(jitter.distortion * log_aspect), 1]
        image = transform_sprite(sprite, extent, radians, jitter.distortion * shear)
        gains = 1 + jitter.color * (brightness + rng.uniform(-0.5, 0.5, 3))
        if jitter.random_tint:
            gains = _sample_tint(self._style)
        if jitter.color or jitter.random_tint:
            image = to_image(np.asarray(image) * np.array([*gains, 1], np.float32))
        return Patch.from_image(image)


def transform_sprite(sprite: Image.Image, extent: np.ndarray, radians: float, shear: float = 0) -> Image.Image:
    """Resize the premultiplied `sprite` to `extent` (width, height), shear it and rotate it. Returns RGBA."""
    oversampling = 2 if extent.max() < 40 else 1
    width, height = (max(round(side * oversampling), 3) for side in extent)
    padded = sprite.resize((width, height), Image.Resampling.BILINEAR).crop((-1, -1, width + 1, height + 1))
    if radians or shear:
        cosine, sine = np.cos(radians), np.sin(radians)
        matrix = np.array([[cosine, shear * cosine - sine], [sine, shear * sine + cosine]])
        size, inverse = np.ceil(np.abs(matrix) @ padded.size).astype(int), np.linalg.inv(matrix)
        coefficients = np.column_stack([inverse, (padded.size - inverse @ size) / 2]).ravel().tolist()
        padded = padded.transform(tuple(size), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)
    return padded.reduce(oversampling).convert("RGBA")


def _sample_tint(style: Style) -> np.ndarray:
    """Channel gains for a sprite whose body has gray level 200, chosen to contrast with the background."""
    rng: Rng = style.rng
    colors = rng.uniform(30, 255, (8, 3))
    is_usable = (colors.max(1) > 130) & (np.abs(colors - style.background_color).max(1) > 70)
    return colors[is_usable.argmax()] / 200
