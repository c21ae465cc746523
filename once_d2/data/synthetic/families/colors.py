"""Domains in which color alone defines the class, and domains in which color is irrelevant."""

import colorsys
from dataclasses import replace

import numpy as np
from PIL import Image

from ..instances import SpriteClass, sample_jitter
from ..placement import SpriteRenderer
from ..sampling import LUMA_WEIGHTS, choose_option, choose_subset, sample_log_uniform, to_image
from ..sprites import PATTERNS, paint_sprite, sample_aspect_ratio, sample_distinct_sprites, sample_mask, stretch_sprite
from ..style import Domain, Style

_BRIGHTNESS_LEVELS = (35, 70, 112, 165, 235)


def build_color_domain(style: Style) -> Domain:
    """One shape, whose classes differ in hue, in brightness, or in the color of one part."""
    rng = style.rng
    mode = choose_option(rng, ["hue", "hue", "hue", "part", "part", "brightness"])
    uses_brightness = style.is_gray or mode == "brightness"
    color_count = max(style.class_count, 2) + int(rng.random() < 0.3)
    colors = (_sample_brightnesses if uses_brightness else _sample_hues)(style, color_count)
    mask, seed = sample_mask(rng, choose_option(rng, [1, 1, 2, 3])), int(rng.integers(1 << 30))
    pattern = choose_option(rng, ["core", "halves", "stripes"] if mode == "part" else ["plain", "plain", *PATTERNS])
    shared_color, aspect_ratio = style.sample_foreground_color(), sample_aspect_ratio(rng)

    def paint_color(mask: Image.Image, color: np.ndarray) -> Image.Image:
        body, marking = (shared_color, color) if mode == "part" else (color, 0.7 * color)
        return stretch_sprite(paint_sprite(mask, body, marking, pattern, seed), aspect_ratio)

    sprites = [paint_color(mask, color) for color in colors]
    class_count = min(max(style.class_count, 2), len(sprites))
    if rng.random() < 0.4:  # Distractors with a class's color and another shape.
        sprites += sample_distinct_sprites(
            lambda: paint_color(sample_mask(rng, 3), choose_option(rng, colors)), 2, sprites, 0.4
        )
    size = sample_log_uniform(rng, 30 if mode == "part" else 20, 110)
    jitter = replace(sample_jitter(style), color=0.05 * style.variation)
    classes = [SpriteClass(style, sprite, size, jitter) for sprite in sprites]
    renderer = SpriteRenderer(style, classes, class_count, allow_occlusion=mode != "part")
    return Domain(class_count, renderer, lighting_range=0.05 if uses_brightness else 0.14)


def build_random_color_domain(style: Style) -> Domain:
    """Each instance has a random color, and classes differ in shape or in pattern."""
    rng, count = style.rng, max(style.class_count, 2)
    body, marking, seed = np.full(3, 200.0), np.full(3, rng.uniform(50, 110)), int(rng.integers(1 << 30))
    if rng.random() < 0.4:
        mask = sample_mask(rng)
        sprites = [paint_sprite(mask, body, marking, each, seed) for each in choose_subset(rng, PATTERNS, count)]
    else:
        sprites = sample_distinct_sprites(
            lambda: paint_sprite(sample_mask(rng, int(rng.integers(1, 5))), body, marking, "plain", seed), count + 1
        )
    aspect_ratio, size = sample_aspect_ratio(rng, 1.6), sample_log_uniform(rng, 34, 100)
    color_style = replace(style, variation=0.7 * style.variation)
    jitter = replace(sample_jitter(color_style), random_tint=True)
    if style.is_gray:
        jitter = replace(jitter, random_tint=False, color=0.25)
        gain = np.array([0.4, 0.4, 0.4, 1] if style.background_color[0] > 125 else [1.1, 1.1, 1.1, 1])
        sprites = [to_image(np.asarray(sprite) * gain) for sprite in sprites]
    classes = [SpriteClass(style, stretch_sprite(sprite, aspect_ratio), size, jitter) for sprite in sprites]
    class_count = min(count, len(classes))
    return Domain(class_count, SpriteRenderer(style, classes, class_count, allow_occlusion=False))


def _sample_hues(style: Style, count: int) -> list[np.ndarray]:
    """At most `count` colors of equal saturation and value that differ from each other and from the background."""
    rng = style.rng
    saturation, value, start = rng.uniform(0.5, 1), rng.uniform(150, 250), rng.random()
    min_distance, colors = rng.uniform(45, 100), list[np.ndarray]()
    for hue in start + np.arange(48) / 48:
        color = np.array(colorsys.hsv_to_rgb(hue % 1, saturation, value))
        if all(np.linalg.norm(color - other) >= min_distance for other in [style.background_color, *colors]):
            colors.append(color)
    return colors[:count] if len(colors) > 1 else _sample_brightnesses(style, count)


def _sample_brightnesses(style: Style, count: int) -> list[np.ndarray]:
    tint = 0.5 + 0.5 * (color := style.sample_foreground_color() + 1) / color.max()
    colors = [level * tint for level in _BRIGHTNESS_LEVELS]
    visible = [color for color in colors if abs((color - style.background_color) @ LUMA_WEIGHTS) > 22]
    return choose_subset(style.rng, visible, count)
