"""Domains of long thin objects and open lattices at any angle, over unlabeled lines."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from ..backgrounds import Background
from ..canvas import Canvas, Patch
from ..placement import paste_randomly, sample_labels
from ..sampling import choose_option, choose_subset, sample_contrasting_color, sample_log_uniform, to_ink
from ..style import Domain, Style

_CHAINS = ("rod", "fiber", "ribbed", "beaded", "banded", "pin", "coil", "barbed")
_LATTICES = ("ladder", "truss", "mesh", "tower")
_OVERSAMPLING = 2


@dataclass(frozen=True)
class _Structure:
    name: str
    length: float
    half_width: float
    color: np.ndarray
    accent: np.ndarray
    bend: float  # Maximum angle between the two ends, in radians.


def build_elongated_domain(style: Style) -> Domain:
    rng, background = style.rng, Background(style, clutter_probability=0.85, shadow_probability=0.25)
    names = choose_option(rng, [_CHAINS, _CHAINS + _LATTICES, _CHAINS + _LATTICES, _LATTICES])
    length, half_width = sample_log_uniform(rng, 65, 270), rng.uniform(3, 6)
    shared_color, bend = style.sample_foreground_color(65), choose_option(rng, [0, 0, 0.6, 1.8])
    has_shared_color, structures = rng.random() < 0.6, []
    for name in choose_subset(rng, names, style.class_count + int(rng.random() < 0.3)):
        color = shared_color if has_shared_color else style.sample_foreground_color(65)
        accents = [sample_contrasting_color(rng, style.is_gray, color, 55) for _ in range(4)]
        accent = max(accents, key=lambda each: np.abs(each - style.background_color).max())
        structure_length, is_lattice = length * rng.uniform(0.8, 1.2), name in _LATTICES
        structure_width = max(structure_length * rng.uniform(0.05, 0.13), 8) if is_lattice else half_width
        structures.append(_Structure(name, structure_length, structure_width, color, accent, 0 if is_lattice else bend))
    class_count, mean_count = min(style.class_count, len(structures)), rng.uniform(600, 1400) / length

    def render(labels: list[int]) -> Canvas:
        canvas, count = background.create_canvas(), round(mean_count * rng.uniform(0.6, 1.3))
        for label in sample_labels(rng, labels + list(range(class_count, len(structures))), count):
            paste_randomly(canvas, rng, _draw_structure(style, structures[label]), label, 0.08, 0.93)
        return canvas

    return Domain(class_count, render, max_blur=0.8)


def _draw_structure(style: Style, structure: _Structure) -> Patch:
    rng, name = style.rng, structure.name
    scale = np.exp(0.4 * style.variation * rng.uniform(-1, 1))
    length = _OVERSAMPLING * np.clip(structure.length * scale, 40, 350)
    radius = _OVERSAMPLING * structure.half_width * np.sqrt(scale)
    node_count = max(round(length / (1.9 * radius)), 4) + 1
    t = np.linspace(0, 1, node_count)
    headings = rng.uniform(0, 2 * np.pi) + structure.bend * rng.uniform(-1, 1) * t
    if name == "fiber":
        headings += rng.uniform(0.4, 0.9) * np.sin(rng.uniform(5, 11) * t + rng.uniform(0, 2 * np.pi))
    tangents = np.c_[np.cos(headings), np.sin(headings)]
    normals, spine = radius * tangents[:, ::-1] * [-1, 1], tangents.cumsum(0) * length / (node_count - 1)
    margin = (1.2 if name in _LATTICES else 2.2) * radius + 4
    spine += margin - spine.min(0)
    image = Image.new("RGBA", (spine.max(0) + margin).astype(int).tolist())
    ink = to_ink(structure.color * (1 + 0.1 * style.variation * rng.uniform(-1, 1)))
    draw, accent, wire_width = ImageDraw.Draw(image), to_ink(structure.accent), round(np.clip(radius / 6, 3, 6))

    def draw_line(points: np.ndarray, width: float = wire_width, color: tuple[int, ...] = ink) -> None:
        draw.line(points.ravel().tolist(), color, round(width), "curve")

    def draw_links(starts: np.ndarray, ends: np.ndarray, width: float = wire_width) -> None:
        for link in np.stack([starts, ends], 1):
            draw_line(link, width)

    if name == "tower":
        normals *= 1.1 - 0.95 * t[:, None]
    left, right = spine + normals, spine - normals
    if name in _LATTICES:
        for rail in (left, right, np.stack([left[0], right[0]]), np.stack([left[-1], right[-1]])):
            draw_line(rail)
    if name in ("rod", "banded"):
        draw_line(spine, 1.6 * radius)
    elif name in ("fiber", "ribbed", "pin", "barbed"):
        draw_line(spine, 0.8 * radius if name in ("pin", "ribbed") else 4)
    if name == "banded":
        for index in range(1, node_count - 2, 2):
            draw_line(spine[index : index + 2], 1.6 * radius, accent)
    elif name in ("beaded", "pin"):
        centers, bead_radius = (spine, radius) if name == "beaded" else (spine[:1], 2 * radius)
        for center in centers:
            draw.ellipse([*(center - bead_radius), *(center + bead_radius)], ink)
    elif name == "ribbed":
        draw_links(spine + 1.6 * normals, spine - 1.6 * normals, 0.8 * radius)
    elif name == "barbed":
        for side in (-1.7, 1.7):
            draw_links(spine[1:], spine[:-1] + side * normals[:-1])
    elif name in ("coil", "truss"):
        draw_line(np.where(np.arange(node_count)[:, None] % 2, left, right), wire_width + 1)
    elif name == "ladder":
        draw_links(left, right)
    elif name in ("mesh", "tower"):
        draw_links(left[:-1], right[1:])
        draw_links(right[:-1], left[1:])
    return Patch.from_image(image.reduce(_OVERSAMPLING))
