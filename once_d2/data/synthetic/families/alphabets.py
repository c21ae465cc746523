"""Alphabets of glyph masks, ordered so that the first glyphs are the most similar to each other."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..sampling import Rng, choose_option, choose_subset

_CELL_HEIGHT = 72
_MARGIN = 11
_MIN_DIFFERENT_PIXELS = 45
# No two characters here differ only in size, as "c" and "C" do.
_CHARACTER_GROUPS = ("EFLTH", "PRB8D", "CGOQD", "35689S", "MNWVYXK", "bdpqgh", "nmhru", "AV4Y7Z2", "aeg69", "tfrkJ")
_SEGMENTS = [(0, 0, 2, 0), (0, 1, 2, 1), (0, 2, 2, 2), (0, 0, 0, 1), (2, 0, 2, 1), (0, 1, 0, 2), (2, 1, 2, 2)]


def sample_alphabet(rng: Rng, glyph_count: int) -> list[Image.Image]:
    """At most `glyph_count` masks of one cell size. No two are equal, even after translation."""
    script = choose_option(rng, ["font", "font", "strokes", "strokes", "segments", "dots", "dots", "icons"])
    size = (_CELL_HEIGHT if script == "icons" else int(rng.integers(52, 73)), _CELL_HEIGHT)
    if script == "font":
        candidates = _generate_characters(rng)
    else:
        draw_parts = {"strokes": _draw_strokes, "segments": _draw_segments, "dots": _draw_dots, "icons": _draw_icons}
        candidates = _generate_combinations(rng, draw_parts[script](rng, size))
    glyphs, aligned = list[Image.Image](), list[np.ndarray]()
    for glyph in islice(candidates, 8 * glyph_count):
        left, top, right, bottom = glyph.getbbox() or (0, 0, 0, 0)
        if bottom - top < 0.4 * _CELL_HEIGHT or right - left < 0.2 * _CELL_HEIGHT:
            continue
        pixels = np.asarray(glyph.crop((left, top, left + _CELL_HEIGHT, top + _CELL_HEIGHT))) > 127
        if all(np.count_nonzero(pixels != other) >= _MIN_DIFFERENT_PIXELS for other in aligned):
            glyphs.append(glyph)
            aligned.append(pixels)
        if len(glyphs) == glyph_count:
            break
    return glyphs


def _generate_characters(rng: Rng) -> Iterator[Image.Image]:
    font, stroke_width = ImageFont.load_default(58), int(rng.integers(3))
    for character in dict.fromkeys("".join(choose_subset(rng, _CHARACTER_GROUPS, len(_CHARACTER_GROUPS)))):
        glyph = Image.new("L", (62, _CELL_HEIGHT))
        ImageDraw.Draw(glyph).text((31, 34), character, 255, font, "mm", stroke_width=stroke_width)
        yield glyph


def _generate_combinations(rng: Rng, parts: list[Image.Image]) -> Iterator[Image.Image]:
    """Unions of `parts`: a random walk that adds or removes one part of an earlier glyph, with rare restarts."""
    masks = np.array([np.asarray(part) for part in parts])
    history = [rng.permutation(len(parts)) < 0.6 * len(parts)]
    while True:
        if np.count_nonzero(selection := history[-1]) >= 2:
            yield Image.fromarray(masks[selection].max(0))
        if len(history) > 10 and rng.random() < 0.5:
            history.append(rng.random(len(parts)) < 0.55)
        else:
            history.append(choose_option(rng, history) ^ (np.arange(len(parts)) == rng.integers(len(parts))))


def _map_to_cell(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Map `points` [N, 2] from the unit square to pixels inside the cell's margin."""
    return _MARGIN + points * (np.array(size) - 2 * _MARGIN)


def _draw_polyline(size: tuple[int, int], width: int, points: np.ndarray) -> Image.Image:
    part = Image.new("L", size)
    draw, pixels = ImageDraw.Draw(part), _map_to_cell(points, size)
    draw.line(pixels.ravel().tolist(), 255, width, "curve")
    for end in pixels[[0, -1]]:
        draw.ellipse([*(end - (width - 1) / 2), *(end + (width - 1) / 2)], 255)
    return part


def _draw_strokes(rng: Rng, size: tuple[int, int]) -> list[Image.Image]:
    """Straight and curved strokes between the nodes of a 3 x 3 grid, each mostly clear of the earlier ones."""
    draw_polyline = partial(_draw_polyline, size, int(rng.integers(5, 9)))
    parts, union = list[Image.Image](), np.zeros(size[::-1], bool)
    curvature, t = choose_option(rng, [0, 0.5, 1]), np.linspace(0, 1, 9)[:, None]
    for _ in range(60):
        start, control, end = np.column_stack(np.divmod(rng.permutation(9)[:3], 3)) / 2
        control = curvature * control + (1 - curvature) * (start + end) / 2
        part = draw_polyline((1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end)
        if union[mask := np.asarray(part) > 0].mean() < 0.35:
            parts.append(part)
            union |= mask
        if len(parts) == 7:
            break
    return parts


def _draw_segments(rng: Rng, size: tuple[int, int]) -> list[Image.Image]:
    width, gap, slant = int(rng.integers(5, 10)), choose_option(rng, [0, 0.2]), choose_option(rng, [0, 0.15])
    parts = []
    for ends in np.reshape(_SEGMENTS, (-1, 2, 2)) / 2:
        points = ends + gap * (ends[::-1] - ends)
        points[:, 0] += slant * (0.5 - points[:, 1])
        parts.append(_draw_polyline(size, width, points))
    return parts


def _draw_dots(rng: Rng, size: tuple[int, int]) -> list[Image.Image]:
    counts = np.array(choose_option(rng, [(2, 3), (2, 3), (2, 4), (3, 3), (3, 4)]))
    spacing = np.array(size) / counts
    radius, is_round = spacing.min() * rng.uniform(0.28, 0.4), rng.random() < 0.75
    parts = []
    for cell in np.ndindex(*counts):
        parts.append(Image.new("L", size))
        center, draw = spacing * (np.array(cell) + 0.5), ImageDraw.Draw(parts[-1])
        (draw.ellipse if is_round else draw.rectangle)([*(center - radius), *(center + radius)], 255)
    return parts


def _draw_icons(rng: Rng, size: tuple[int, int]) -> list[Image.Image]:
    """A closed frame, a central disc, and four triangles or spokes that point outward."""
    angles = np.linspace(0, 2 * np.pi, choose_option(rng, [5, 7, 25])) + choose_option(rng, [0, np.pi / 4])
    parts = [
        _draw_polyline(size, 5, 0.5 + 0.62 * np.c_[np.cos(angles), np.sin(angles)]),
        _draw_polyline(size, int(rng.integers(11, 16)), np.full((2, 2), 0.5)),
    ]
    radii, offsets = choose_option(rng, [([0.2, 0.45, 0.2, 0.2], [-0.6, 0, 0.6, -0.6]), ([0.2, 0.45], [0, 0])])
    for angle in np.arange(4) * np.pi / 2 + angles[0]:
        directions = np.c_[np.cos(angle + np.array(offsets)), np.sin(angle + np.array(offsets))]
        parts.append(_draw_polyline(size, 7, 0.5 + np.array(radii)[:, None] * directions))
    return parts
