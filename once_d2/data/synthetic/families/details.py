"""Domains whose classes share a body and differ in one detail."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw

from ..instances import SpriteClass, sample_jitter
from ..placement import SpriteRenderer
from ..sampling import (
    choose_option,
    choose_subset,
    compute_direction,
    sample_contrasting_color,
    sample_log_uniform,
    to_ink,
)
from ..sprites import SPRITE_SIZE, paint_sprite, sample_aspect_ratio, sample_mask, stretch_sprite
from ..style import Domain, Style

_DETAILS = ("none", "notch", "chip", "hole", "dot", "cross", "ring", "tab", "line")
_PADDING = 20
_CENTER = np.full(2, SPRITE_SIZE / 2 + _PADDING)
_TRANSPARENT = (0, 0, 0, 0)
_MIN_BODY_RADIUS = 42


class _Body:
    """A sprite that contains a disc of _MIN_BODY_RADIUS, on which details are drawn."""

    def __init__(self, style: Style):
        rng, self._color = style.rng, style.sample_foreground_color(50)
        # The mark must also differ from the background, or a dot would look like a hole.
        marks = [sample_contrasting_color(rng, style.is_gray, self._color, 60) for _ in range(6)]
        mark_color = max(marks, key=lambda color: np.abs(color - style.background_color).max())
        self.has_distinct_mark = np.abs(mark_color - style.background_color).max() > 60
        self._ink, self._radius = to_ink(mark_color), rng.uniform(9, 12)
        disc = np.hypot(*(np.indices((SPRITE_SIZE, SPRITE_SIZE)) - SPRITE_SIZE / 2)) < _MIN_BODY_RADIUS
        while not np.asarray(mask := sample_mask(rng))[disc].all():
            pass
        pattern = choose_option(rng, ["plain", "plain", "stripes", "mottled", "rings"])
        sprite = paint_sprite(mask, self._color, 0.88 * self._color, pattern, int(rng.integers(1 << 30)))
        self._sprite = sprite.crop((-_PADDING, -_PADDING, SPRITE_SIZE + _PADDING, SPRITE_SIZE + _PADDING))

    def draw_details(self, detail: str, angles: list[float]) -> Image.Image:
        """The body with one `detail` in each direction of `angles`, in radians."""
        sprite, radius = self._sprite.copy(), self._radius
        draw, alpha = ImageDraw.Draw(sprite), np.asarray(self._sprite)[..., 3]
        for angle in angles:
            direction = compute_direction(angle)
            ray = (_CENTER + np.arange(len(alpha))[:, None] * direction).clip(0, len(alpha) - 1).astype(int)
            edge, inner = ray[(alpha[ray[:, 1], ray[:, 0]] < 128).argmax()], _CENTER + 28 * direction
            if detail in ("dot", "hole"):
                draw.ellipse([*(inner - radius), *(inner + radius)], self._ink if detail == "dot" else _TRANSPARENT)
            elif detail == "ring":
                draw.ellipse([*(inner - 15), *(inner + 15)], outline=self._ink, width=6)
            elif detail == "cross":
                for arm in np.diag([16, 16]):
                    draw.line([*(inner - arm), *(inner + arm)], self._ink, 7)
            elif detail == "line":
                draw.line([*(_CENTER - 36 * direction), *(_CENTER + 36 * direction)], self._ink, 7)
            elif detail == "notch":
                draw.line([*(edge - 24 * direction), *(edge + 14 * direction)], _TRANSPARENT, 14)
            elif detail == "chip":
                draw.ellipse([*(edge - 26), *(edge + 26)], _TRANSPARENT)
            elif detail == "tab":
                draw.line([*(edge - 8 * direction), *(edge + 18 * direction)], to_ink(self._color), 16)
        return sprite


def build_detail_domain(style: Style) -> Domain:
    rng, body = style.rng, _Body(style)
    class_count = max(style.class_count, 2)
    count, start = class_count + int(rng.random() < 0.3), choose_option(rng, [-np.pi / 2, rng.uniform(0, 2 * np.pi)])
    mode = choose_option(rng, ["type", "type", "type", "count", "count", "position", "orientation"])
    detail = choose_option(rng, ["dot", "dot", "hole", "notch", "tab"])
    jitter = sample_jitter(replace(style, variation=0.55 * style.variation))
    if mode == "type":
        details = [each for each in _DETAILS if each != "hole" or body.has_distinct_mark]
        sprites = [body.draw_details(each, [start]) for each in choose_subset(rng, details, count)]
    elif mode == "count":
        first = int(rng.integers(2))
        counts = rng.permutation(range(first, min(first + count, 7)))
        sprites = [body.draw_details(detail, _space_angles(start, each)) for each in counts]
    else:
        angles = choose_subset(rng, _space_angles(start, 4 if count <= 4 else 6), count)
        jitter = replace(jitter, rotation=min(jitter.rotation, 8))
        if mode == "position":
            sprites = [body.draw_details(detail, [angle]) for angle in angles]
        else:
            upright = body.draw_details(detail, [0])
            sprites = [upright.rotate(np.degrees(angle), Image.Resampling.BILINEAR, True) for angle in angles]
    aspect_ratio = 1 if mode == "orientation" else sample_aspect_ratio(rng, 1.5)
    scale = sample_log_uniform(rng, 36, 105) / SPRITE_SIZE
    sprites = [stretch_sprite(sprite.crop(sprite.getbbox()), aspect_ratio) for sprite in sprites]
    classes = [SpriteClass(style, sprite, scale * max(sprite.size), jitter) for sprite in sprites]
    class_count = min(class_count, len(classes))
    return Domain(class_count, SpriteRenderer(style, classes, class_count, allow_occlusion=False), max_blur=0.9)


def _space_angles(start: float, count: int) -> list[float]:
    return [start + 2 * np.pi * index / count for index in range(count)]
