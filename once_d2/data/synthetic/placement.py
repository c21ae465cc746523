"""Layouts: scattered, touching, abreast, or on a grid."""

from collections.abc import Sequence

import numpy as np

from .backgrounds import Background
from .canvas import IMAGE_SIZE, Canvas, Patch
from .instances import SpriteClass
from .sampling import Rng, choose_option, compute_direction, sample_log_uniform
from .style import Style

_MAX_ATTEMPTS = 12


def sample_labels(rng: Rng, labels: Sequence[int], count: int) -> list[int]:
    """Each of `labels` once, then random ones with unequal frequencies, up to a total of `count`."""
    extra = rng.choice(labels, max(count - len(labels), 0), p=rng.dirichlet(np.full(len(labels), 2.0)))
    return [*labels, *extra.tolist()]


def paste_randomly(
    canvas: Canvas, rng: Rng, patch: Patch, label: int, max_overlap: float = 0, min_inside: float = 1
) -> np.ndarray | None:
    """Return the center of the pasted `patch`, or None if no attempt satisfied the constraints."""
    margin = np.minimum(np.array(patch.image.size) * (min_inside - 0.5), IMAGE_SIZE / 2)
    for center in rng.uniform(margin, IMAGE_SIZE - margin, (_MAX_ATTEMPTS, 2)):
        if canvas.paste_patch(patch, center, label, max_overlap, min_inside):
            return center
    return None


def compute_grid_centers(rng: Rng, spacing: np.ndarray, radians: float = 0, stagger: float = 0) -> np.ndarray:
    """The points [N, 2] of a rotated lattice inside the image, row by row. Odd rows shift by `stagger` cells."""
    radius = int(0.75 * IMAGE_SIZE / spacing.min()) + 1
    rows, columns = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    x, y = (columns + stagger * (rows % 2) + rng.random()) * spacing[0], (rows + rng.random()) * spacing[1]
    centers = np.outer(x, compute_direction(radians)) + np.outer(y, compute_direction(radians + np.pi / 2))
    return centers[(np.abs(centers) < IMAGE_SIZE / 2).all(1)] + IMAGE_SIZE / 2


class SpriteRenderer:
    """Draws `classes` in one layout per domain. Those from index `class_count` on are distractors."""

    def __init__(
        self,
        style: Style,
        classes: Sequence[SpriteClass],
        class_count: int,
        allow_occlusion: bool = True,
        background: Background | None = None,
    ):
        rng = self._rng = style.rng
        self._classes, self._distractor_labels = classes, list(range(class_count, len(classes)))
        self._background = background or Background(style)
        self._layout = choose_option(rng, ["scattered", "scattered", "scattered", "touching", "abreast", "grid"])
        self._max_overlap = choose_option(rng, [0, 0.1, 0.25]) if allow_occlusion else 0
        self._min_inside = 0.6 if allow_occlusion else 1
        sizes = np.array([each.size for each in classes])
        self._spacing = sizes.max() * rng.uniform(1.1, 1.5, 2)
        if self._layout == "grid" and sizes.max() > 80:
            self._layout = "scattered"
        self._mean_count = np.clip(sample_log_uniform(rng, 0.12, 0.6) * IMAGE_SIZE**2 / np.mean(sizes**2), 3, 32)

    def __call__(self, labels: list[int]) -> Canvas:
        rng, canvas = self._rng, self._background.create_canvas()
        count = round(self._mean_count * rng.uniform(0.5, 1.3))
        sequence = sample_labels(rng, labels + self._distractor_labels, count)
        if self._layout == "grid":
            self._paste_grid(canvas, sequence)
        else:
            self._paste_runs(canvas, sequence)
        return canvas

    def _paste_grid(self, canvas: Canvas, sequence: list[int]) -> None:
        rng = self._rng
        centers = compute_grid_centers(rng, self._spacing, rng.normal(0, 0.04))
        nearest = np.abs(centers - rng.uniform(0.35, 0.65, 2) * IMAGE_SIZE).max(1).argsort()[: len(sequence)]
        for label, center in zip(sequence, rng.permutation(centers[nearest]), strict=False):
            patch = self._classes[label].sample_patch(self._classes[label].sample_rotation())
            canvas.paste_patch(patch, center, label, self._max_overlap, self._min_inside)

    def _paste_runs(self, canvas: Canvas, sequence: list[int]) -> None:
        """Each instance starts a run at a random position, or touches the previous one along the run's heading."""
        rng, previous, heading, radians = self._rng, None, 0.0, 0.0
        for label in sequence:
            sprite_class = self._classes[label]
            if self._layout == "scattered" or rng.random() < 0.25:
                previous = None
            if previous is None or self._layout != "abreast":
                radians, heading = sprite_class.sample_rotation(), rng.uniform(0, 2 * np.pi)
                if self._layout == "abreast":
                    heading = radians + np.pi / 2 * sprite_class.is_wide + choose_option(rng, [0, np.pi])
            patch = sprite_class.sample_patch(radians)
            if previous is not None:
                previous = self._paste_adjacent(canvas, patch, label, previous, heading)
            if previous is None:
                previous = paste_randomly(canvas, rng, patch, label, self._max_overlap, self._min_inside)

    def _paste_adjacent(
        self, canvas: Canvas, patch: Patch, label: int, origin: np.ndarray, heading: float
    ) -> np.ndarray | None:
        step = compute_direction(heading) * max(patch.image.size) / 12
        for center in origin + np.arange(3, 20)[:, None] * step:
            if canvas.paste_patch(patch, center, label, self._max_overlap, self._min_inside):
                return center
        return None
