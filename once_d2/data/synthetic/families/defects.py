"""Domains of objects without a sharp outline: surface defects, plumes, and targets in speckle noise."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw

from ..backgrounds import Background
from ..canvas import Canvas, Patch, Shadow
from ..instances import SpriteClass, sample_jitter
from ..placement import SpriteRenderer, paste_randomly, sample_labels
from ..sampling import (
    Rng,
    choose_option,
    choose_subset,
    compute_direction,
    sample_log_uniform,
    sample_smooth_noise,
    to_image,
)
from ..sprites import paint_sprite, sample_aspect_ratio, sample_distinct_sprites, sample_mask, stretch_sprite
from ..style import Domain, Style

_LINEAR_DEFECTS = ("scratch", "crack", "pits")
_SURFACE_DEFECTS = (*_LINEAR_DEFECTS, "dark_stain", "light_stain", "hole", "ring", "hatching", "roughness")
_PLUMES = ("dark_plume", "light_plume", "roughness")
_ALPHA_THRESHOLD = 28


def build_defect_domain(style: Style) -> Domain:
    rng = style.rng
    mode = choose_option(rng, ["surface", "surface", "surface", "plume", "speckle", "speckle"])
    if mode == "speckle":
        return _build_speckle_domain(style)
    # A medium background leaves contrast for both dark and light defects.
    style = replace(style, background_color=65 + 0.48 * style.background_color)
    if mode == "plume":
        names, size = list(_PLUMES[: max(style.class_count, 2)]), sample_log_uniform(rng, 70, 170)
        background = Background(style, ["fractal", "smooth", "gradient"], (4, 14), 0.5, 0)
    else:
        names, size = choose_subset(rng, _SURFACE_DEFECTS, style.class_count), sample_log_uniform(rng, 32, 105)
        background = Background(style, ["stripes", "weave", "weave", "grain", "fractal", "tiles"], (7, 20), 0, 0)
    contrast, mean_count = rng.uniform(0.55, 1), rng.uniform(200, 550) / size
    tints = rng.normal(0, 0 if style.is_gray else 14, (len(names), 3))

    def render(labels: list[int]) -> Canvas:
        canvas = background.create_canvas()
        for label in sample_labels(rng, labels, round(mean_count * rng.uniform(0.5, 1.4))):
            side = round(size * np.exp((0.1 + 0.35 * style.variation) * rng.uniform(-1, 1)))
            draw_defect = _draw_linear_defect if names[label] in _LINEAR_DEFECTS else _draw_area_defect
            levels, opacity = draw_defect(rng, names[label], side)
            pixels = np.empty((side, side, 4), np.float32)
            pixels[..., :3], pixels[..., 3] = np.asarray(levels)[..., None] + tints[label], 255 * contrast * opacity
            patch = Patch.from_image(to_image(pixels), _ALPHA_THRESHOLD)
            paste_randomly(canvas, rng, patch, label)
        return canvas

    return Domain(len(names), render, max_blur=0.7, max_noise=6)


def _draw_linear_defect(rng: Rng, name: str, side: int) -> tuple[np.ndarray | float, np.ndarray]:
    """The gray level and the opacity [side, side]."""
    mask, heading = Image.new("L", (2 * side, 2 * side)), rng.uniform(0, 2 * np.pi)
    draw = ImageDraw.Draw(mask)
    if name == "pits":
        for center in side * (1 + rng.uniform(-0.55, 0.55, (rng.integers(12, 24), 2))):
            radius = rng.uniform(2, 3 + side / 35)
            draw.ellipse([*(center - radius), *(center + radius)], 255)
    else:
        bend = rng.normal(0, 0.65, 14) if name == "crack" else np.linspace(0, rng.normal(0, 0.4), 14)
        points = np.c_[np.cos(heading + bend), np.sin(heading + bend)].cumsum(0) * side / 8
        points += side - (points.min(0) + points.max(0)) / 2
        draw.line(points.ravel().tolist(), 255, int(rng.integers(3, 6)), "curve")
        if name == "crack":
            branch_end = points[7] + side / 3 * compute_direction(heading + choose_option(rng, [-1, 1]))
            draw.line([*points[7], *branch_end], 255, 3)
    return 250 if name == "scratch" else 10, np.asarray(mask.reduce(2)) / 255


def _draw_area_defect(rng: Rng, name: str, side: int) -> tuple[np.ndarray | float, np.ndarray]:
    """The gray level, constant or [side, side], and the opacity [side, side]."""
    axis = np.linspace(-1, 1, side, dtype=np.float32)
    is_plume = name.endswith("plume")
    cosine, sine = compute_direction(rng.normal(0, 0.5) if is_plume else rng.uniform(0, np.pi)).tolist()
    u, v = cosine * axis + sine * axis[:, None], cosine * axis[:, None] - sine * axis
    level = 245 if name.startswith("light") else 15
    if is_plume:  # Widens upward from its source.
        u = (u + 0.12 * sample_smooth_noise(rng, (side, side), 5)) / (0.5 - 0.35 * v).clip(min=0.1)
    else:
        u = u * rng.uniform(1, 1.6)
    radius = np.hypot(u, v) * (1.15 + 0.1 * sample_smooth_noise(rng, (side, side), 6)).clip(min=1)
    if is_plume:
        density = (0.75 + 0.17 * sample_smooth_noise(rng, (side, side), 12)).clip(0.3, 1)
        return level, (2.6 * (1 - radius)).clip(0, 1) * density
    if name == "hole":  # A dark interior with a light rim.
        return 230 * ((radius - 0.5) * 12).clip(0, 1), ((0.72 - radius) * 20).clip(0, 1)
    if name == "ring":
        return level, 0.65 * (1 - np.abs(radius - 0.82) / 0.16).clip(0, 1)
    opacity = (5 * (1 - radius)).clip(0, 1)
    if name == "hatching":
        return 128 + 120 * np.sin(v * side * 0.45), 0.7 * opacity
    if name == "roughness":
        return 128 + 110 * sample_smooth_noise(rng, (side, side), side // 2), 0.7 * opacity
    return level, 0.55 * opacity


def _build_speckle_domain(style: Style) -> Domain:
    """Targets that differ in shape, brighter than the background, with an optional long shadow."""
    rng = style.rng
    tint = (style.background_color + 60) / (style.background_color + 60).max()
    style = replace(style, background_color=rng.uniform(45, 95) * tint, variation=0.6 * style.variation)
    gain, seed = sample_log_uniform(rng, 1.7, 3.6), int(rng.integers(1 << 30))
    body = (gain * style.background_color).clip(max=240)
    marking = (body + style.background_color) / 2

    def sample_target() -> Image.Image:
        pattern = choose_option(rng, ["plain", "plain", "stripes", "core"])
        return paint_sprite(sample_mask(rng, int(rng.integers(1, 5))), body, marking, pattern, seed)

    sprites = sample_distinct_sprites(sample_target, min(style.class_count, 4), min_difference=0.38)
    size, jitter = sample_log_uniform(rng, 28, 80), replace(sample_jitter(style), rotation=180)
    sprites = [stretch_sprite(sprite, sample_aspect_ratio(rng)) for sprite in sprites]
    classes = [SpriteClass(style, sprite, size * rng.uniform(0.8, 1.3), jitter) for sprite in sprites]
    background = Background(style, ["fractal", "smooth", "stripes"], (3, 10), 0.2, 0)
    if rng.random() < 0.7:
        x, y = size * rng.uniform(0.15, 0.4) * compute_direction(rng.uniform(0, 2 * np.pi))
        background.shadow = Shadow((round(x), round(y)), rng.uniform(0.5, 0.85))
    renderer = SpriteRenderer(style, classes, len(classes), False, background)
    return Domain(len(classes), renderer, speckle=rng.uniform(0.2, 0.55))
