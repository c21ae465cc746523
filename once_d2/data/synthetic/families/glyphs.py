"""Domains of small printed or embossed glyphs, among unlabeled glyphs of the same alphabet."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from ..backgrounds import Background
from ..canvas import IMAGE_SIZE, Canvas, Patch
from ..instances import transform_sprite
from ..placement import compute_grid_centers, paste_randomly, sample_labels
from ..sampling import choose_option, compute_direction, sample_contrasting_color, sample_log_uniform, to_image, to_ink
from ..style import Domain, Style
from .alphabets import sample_alphabet


class _GlyphRenderer:
    def __init__(self, style: Style):
        rng = style.rng
        self._style = style
        glyphs = sample_alphabet(rng, max(style.class_count, 2) + int(rng.integers(2, 12)))
        self.class_count = max(min(max(style.class_count, 2), len(glyphs) - 1), 1)
        self._finish = choose_option(rng, ["print", "print", "print", "relief", "relief", "tile"])
        self._boxes_cell = self._finish == "tile" or rng.random() < 0.3
        self._layout = choose_option(rng, ["rows", "rows", "grid", "scattered"])
        glyph_height = np.median([np.asarray(glyph).any(1).sum() for glyph in glyphs])
        min_height = (18 if self._finish == "relief" else 14) * glyphs[0].height / glyph_height
        height = sample_log_uniform(rng, min_height, 46)
        self._cell = np.array(glyphs[0].size) * height / glyphs[0].height
        self._spacing = (self._cell + 2) * rng.uniform(1.05, [1.3, 1.9 if self._layout == "rows" else 1.3])
        self._light_angle, self._relief_contrast = rng.uniform(0, 2 * np.pi), rng.uniform(0.2, 0.5)
        self._mean_count = sample_log_uniform(rng, 25, 110)
        amplitude_range = (1.5, 5) if self._finish == "relief" else (2, 12)
        self._background = Background(
            style, amplitude_range=amplitude_range, clutter_probability=0.2, shadow_probability=0
        )
        self._sprites = self._paint_glyphs(glyphs)

    def __call__(self, labels: list[int]) -> Canvas:
        rng, variation = self._style.rng, self._style.variation
        canvas, count = self._background.create_canvas(), round(self._mean_count * rng.uniform(0.6, 1.3))
        radians, scale = variation * rng.uniform(-0.12, 0.12), 1 + variation * rng.uniform(-0.1, 0.1)
        centers = self._sample_centers(count, radians, scale)
        count = min(count, len(centers))
        distractors = list(range(self.class_count, len(self._sprites))) or labels
        sequence = sample_labels(rng, labels, round(count * rng.uniform(0.3, 0.7)))
        sequence += rng.choice(distractors, max(count - len(sequence), 0)).tolist()
        light = compute_direction(self._light_angle + variation * rng.uniform(-0.6, 0.6))
        patches: dict[tuple[int, int], Patch] = {}
        for label, center in zip(sequence, rng.permutation(centers), strict=False):
            if (key := (label, int(rng.integers(1 + int(2 * variation))))) not in patches:
                patches[key] = self._create_patch(label, radians, scale, light)
            if self._layout == "scattered":
                paste_randomly(canvas, rng, patches[key], label)
            else:
                canvas.paste_patch(patches[key], center + variation * rng.uniform(-0.7, 0.7, 2), label, 0.03)
        return canvas

    def _paint_glyphs(self, glyphs: list[Image.Image]) -> list[Image.Image]:
        """Premultiplied sprites of the whole cell."""
        style, (width, height) = self._style, glyphs[0].size
        ink, base = style.sample_foreground_color(style.rng.uniform(50, 90)), Image.new("RGBA", (width, height))
        if self._finish == "tile":
            radius = choose_option(style.rng, [0, 8, 16])
            ImageDraw.Draw(base).rounded_rectangle([0, 0, width - 1, height - 1], radius, to_ink(ink))
            ink = sample_contrasting_color(style.rng, style.is_gray, ink, 75)
        sprites = [base.convert("RGBa") for _ in glyphs]
        for sprite, glyph in zip(sprites, glyphs, strict=True):
            sprite.paste(Image.new("RGBa", glyph.size, (*to_ink(ink), 255)), mask=glyph)
        return sprites

    def _sample_centers(self, count: int, radians: float, scale: float) -> np.ndarray:
        """A block of about `count` cells. Rows have gaps between words."""
        rng = self._style.rng
        centers = compute_grid_centers(rng, scale * self._spacing, radians)
        centers = centers[(np.abs(centers - IMAGE_SIZE / 2) < (IMAGE_SIZE - 1.2 * self._cell) / 2).all(1)]
        weights = [1.0, 1.0]
        if self._layout == "rows":
            centers, weights = centers[rng.random(len(centers)) > 0.15], [rng.uniform(0.2, 0.7), 1.0]
        distances = (np.abs(centers - rng.uniform(0.3, 0.7, 2) * IMAGE_SIZE) * weights).max(1)
        return centers[distances.argsort()[:count]]

    def _create_patch(self, label: int, radians: float, scale: float, light: np.ndarray) -> Patch:
        rng, variation = self._style.rng, self._style.variation
        freedom = variation * (0.2 if self._layout == "scattered" else 0.04)
        extent = self._cell * scale * (1 + freedom * rng.uniform(-0.7, 0.7))
        radians += freedom * rng.uniform(-1, 1)
        image = transform_sprite(self._sprites[label], extent, radians)
        outline = image
        if self._boxes_cell and self._finish != "tile":
            outline = transform_sprite(Image.new("RGBa", (4, 4), (0, 0, 0, 255)), extent, radians)
        if self._finish == "relief":
            image = self._emboss_glyph(image.getchannel("A"), light)
        return Patch(image, np.asarray(outline.getchannel("A")) > 80)

    def _emboss_glyph(self, height_map: Image.Image, light: np.ndarray) -> Image.Image:
        """Translucent white on slopes that face `light` and black on the opposite slopes."""
        heights = np.asarray(height_map.filter(ImageFilter.GaussianBlur(0.7)), np.float32)
        y_slope, x_slope = np.gradient(heights)
        # The constant term keeps strokes that are parallel to the light visible.
        shade = 2.6 * (light[0] * x_slope + light[1] * y_slope) - 0.3 * heights
        return to_image(np.dstack([255 * (shade > 0), self._relief_contrast * np.abs(shade)])).convert("RGBA")


def build_glyph_domain(style: Style) -> Domain:
    renderer = _GlyphRenderer(style)
    return Domain(renderer.class_count, renderer, max_blur=0.65, max_noise=5)
