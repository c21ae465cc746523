"""Blur, lighting and sensor noise."""

import numpy as np
from PIL import Image, ImageFilter

from .canvas import IMAGE_SIZE
from .sampling import choose_option, to_image
from .style import Domain, Style

_NOISE_MARGIN = 64  # Each image crops the domain's noise field at a random offset below this.


class Camera:
    def __init__(self, style: Style, domain: Domain):
        rng = style.rng
        self._style, self._domain = style, domain
        self._blur = domain.max_blur * choose_option(rng, [0, rng.random(), rng.random()])
        self._noise_level = domain.max_noise * rng.random() ** 2
        self._noise = rng.standard_normal((IMAGE_SIZE + _NOISE_MARGIN,) * 2, np.float32)

    def capture_image(self, image: Image.Image) -> Image.Image:
        rng, lighting_range = self._style.rng, self._domain.lighting_range
        if self._style.is_gray:
            image = image.convert("L")
        if self._blur > 0.25:
            image = image.filter(ImageFilter.GaussianBlur(self._blur * rng.uniform(0.6, 1)))
        ramp = np.linspace(-0.5, 0.5, IMAGE_SIZE, dtype=np.float32)
        exposure, x_slope, y_slope = rng.uniform(-lighting_range, lighting_range, 3).tolist()
        gain = 1 + exposure + x_slope * ramp + y_slope * ramp[:, None]
        if speckle := self._domain.speckle:
            gain *= np.exp(speckle * self._crop_noise() - speckle**2 / 2)
        noise = self._noise_level * rng.uniform(0.5, 1) * self._crop_noise()
        channels = [
            to_image(np.asarray(channel) * gain * rng.normal(1, lighting_range / 8) + noise)
            for channel in image.split()
        ]
        return Image.merge(image.mode, channels).convert("RGB")

    def _crop_noise(self) -> np.ndarray:
        left, top = self._style.rng.integers(_NOISE_MARGIN, size=2)
        return self._noise[top : top + IMAGE_SIZE, left : left + IMAGE_SIZE]
