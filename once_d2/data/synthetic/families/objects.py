"""Domains of blobs, compound objects, emblems and words, with large changes of scale."""

from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..instances import SpriteClass, sample_jitter
from ..placement import SpriteRenderer
from ..sampling import choose_option, sample_color, sample_contrasting_color, sample_log_uniform, to_ink
from ..sprites import (
    SPRITE_SIZE,
    sample_aspect_ratio,
    sample_blob,
    sample_compound,
    sample_distinct_sprites,
    sample_mask,
    sample_outline,
    stretch_sprite,
)
from ..style import Domain, Style


def build_object_domain(style: Style) -> Domain:
    rng = style.rng
    is_flat = rng.random() < 0.45
    shared_mask = sample_mask(rng) if rng.random() < 0.3 else None
    shared_color = style.sample_foreground_color() if shared_mask is None and rng.random() < 0.4 else None

    def sample_object() -> Image.Image:
        if is_flat:
            return _sample_word(style) if rng.random() < 0.4 else _sample_emblem(style, shared_mask)
        if rng.random() < 0.35:
            return sample_compound(style)
        return stretch_sprite(sample_blob(style, shared_mask, shared_color), sample_aspect_ratio(rng))

    sprites = sample_distinct_sprites(sample_object, style.class_count + int(rng.integers(4)), min_difference=0.35)
    jitter, size = sample_jitter(style), sample_log_uniform(rng, 40, 125)
    if is_flat:
        jitter = replace(jitter, scale=rng.uniform(0.6, 1.1), distortion=rng.uniform(0.1, 0.35), deformation=0)
    elif rng.random() < 0.5:
        jitter = replace(jitter, scale=rng.uniform(0.5, 1))
    classes = []
    for sprite in sprites:
        elongation = max(sprite.size) / min(sprite.size)
        classes.append(SpriteClass(style, sprite, size * elongation**0.35 * rng.uniform(0.65, 1.2), jitter))
    class_count = min(style.class_count, len(classes))
    return Domain(class_count, SpriteRenderer(style, classes, class_count))


def _sample_emblem(style: Style, mask: Image.Image | None) -> Image.Image:
    """Flat polygons, and sometimes a letter, clipped to `mask` or to a random outline."""
    rng, color = style.rng, style.sample_foreground_color(45)
    emblem = Image.new("RGB", (SPRITE_SIZE, SPRITE_SIZE), to_ink(color))
    draw = ImageDraw.Draw(emblem)
    for radius in np.sort(rng.uniform(12, 50, rng.integers(2, 5)))[::-1]:
        points = sample_outline(rng) * radius * rng.uniform(0.5, 1, 2) + SPRITE_SIZE / 2 + rng.normal(0, 12, 2)
        draw.polygon(points.ravel().tolist(), to_ink(sample_contrasting_color(rng, style.is_gray, color)))
    if rng.random() < 0.4:
        ink, font = to_ink(sample_color(rng, style.is_gray)), ImageFont.load_default(70)
        draw.text(
            (SPRITE_SIZE / 2, SPRITE_SIZE / 2), choose_option(rng, ascii_uppercase), ink, font, "mm", stroke_width=2
        )
    emblem.putalpha(mask or sample_mask(rng))
    return stretch_sprite(emblem, sample_aspect_ratio(rng, 2))


def _sample_word(style: Style) -> Image.Image:
    """Three to six random letters, with or without a plate."""
    rng, color = style.rng, style.sample_foreground_color(60)
    letters = choose_option(rng, [ascii_uppercase, ascii_lowercase])
    text = "".join(choose_option(rng, letters) for _ in range(rng.integers(3, 7)))
    font, stroke_width = ImageFont.load_default(56), int(rng.integers(1, 4))
    left, top, right, bottom = font.getbbox(text, stroke_width=stroke_width)
    padding = choose_option(rng, [0, 12])
    word = Image.new("RGBA", (int(right - left) + 2 * padding, int(bottom - top) + 2 * padding), (*to_ink(color), 0))
    draw = ImageDraw.Draw(word)
    if padding:
        draw.rounded_rectangle([0, 0, word.width - 1, word.height - 1], int(rng.integers(20)), to_ink(color))
        color = sample_contrasting_color(rng, style.is_gray, color, 70)
    draw.text((padding - left, padding - top), text, to_ink(color), font, stroke_width=stroke_width)
    return word
