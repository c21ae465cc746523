"""Domains of 50 to 300 small objects that touch or partly overlap."""

from dataclasses import replace

import numpy as np

from ..backgrounds import Background
from ..canvas import IMAGE_SIZE, Canvas
from ..instances import SpriteClass, sample_jitter
from ..placement import compute_grid_centers, sample_labels
from ..sampling import choose_option, sample_log_uniform
from ..sprites import sample_blob, sample_distinct_sprites, sample_mask, stretch_sprite
from ..style import Domain, Style

_PATCHES_PER_CLASS = 30
_MIN_COUNT, _MAX_COUNT = 50, 300


def build_crowd_domain(style: Style) -> Domain:
    rng, background = style.rng, Background(style, clutter_probability=0.15)
    is_packed, shared_mask = rng.random() < 0.35, sample_mask(rng) if rng.random() < 0.6 else None
    sprites = sample_distinct_sprites(
        lambda: sample_blob(style, shared_mask or sample_mask(rng)), min(style.class_count, 5), min_difference=0.45
    )
    size, aspect_ratio = sample_log_uniform(rng, 15, 40), choose_option(rng, [1, 1, rng.uniform(1, 2)])
    jitter = replace(sample_jitter(style), scale=0.22 * style.variation, rotation=3 if is_packed else 180)
    classes = [SpriteClass(style, stretch_sprite(sprite, aspect_ratio), size, jitter) for sprite in sprites]
    patches = [[each.sample_patch(each.sample_rotation()) for _ in range(_PATCHES_PER_CLASS)] for each in classes]
    if is_packed:
        spacing, stagger = size * rng.uniform(0.95, 1.1) / np.array([1, aspect_ratio]), choose_option(rng, [0, 0.5])
    else:
        spacing, stagger = size * rng.uniform(0.8, 1) / np.sqrt(aspect_ratio) * np.array([1, 0.9]), 0.5
    mean_count = rng.uniform(70, 280)

    def render(labels: list[int]) -> Canvas:
        canvas = background.create_canvas()
        centers = compute_grid_centers(rng, spacing, rng.normal(0, 0.03 if is_packed else 1), stagger)
        centers += rng.normal(0, size * (0.015 if is_packed else 0.15), centers.shape)
        cluster_centers = rng.uniform(0.2, 0.8, (1 if is_packed else rng.integers(1, 6), 1, 2)) * IMAGE_SIZE
        distances = np.linalg.norm(centers - cluster_centers, np.inf if is_packed else 2, axis=2).min(0)
        distances *= rng.uniform(1, 1.01 if is_packed else 1.6, len(centers))
        remaining_count = int(np.clip(mean_count * rng.uniform(0.7, 1.3), _MIN_COUNT, _MAX_COUNT))
        for label, center in zip(sample_labels(rng, labels, len(centers)), centers[distances.argsort()], strict=False):
            remaining_count -= canvas.paste_patch(choose_option(rng, patches[label]), center, label, 0.35, 0.65)
            if not remaining_count:
                break
        return canvas

    return Domain(len(classes), render, max_blur=0.9)
