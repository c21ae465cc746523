"""Painting and comparing upright RGBA sprites."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import distance_transform_edt

from .sampling import Rng, choose_option, sample_contrasting_color, sample_smooth_noise, to_image, to_ink
from .style import Style

SPRITE_SIZE = 128
PATTERNS = ("plain", "core", "stripes", "halves", "mottled", "dots", "checks", "rings")
_THUMBNAIL_SIZE = 24


def sample_outline(rng: Rng) -> np.ndarray:
    """Vertices [N, 2] from -1 to 1 of a polygon, a blob, a rounded square, a star or a disc."""
    shape = choose_option(rng, ["polygon", "polygon", "blob", "blob", "square", "square", "star", "disc"])
    vertex_count = {"polygon": rng.integers(3, 7), "star": 2 * rng.integers(4, 9)}.get(shape, 72)
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + rng.uniform(0, 2 * np.pi)
    points = np.c_[np.cos(angles), np.sin(angles)]
    if shape == "blob":
        points *= 1 + sum(rng.uniform(0, 0.22) * np.cos(k * angles[:, None] + rng.uniform(0, 7)) for k in (2, 3, 5))
    elif shape == "square":
        points /= np.linalg.norm(points, choose_option(rng, [4, 40]), axis=1, keepdims=True)
    elif shape == "star":
        points[::2] *= rng.uniform(0.5, 0.75)
    return points / np.abs(points).max()


def sample_mask(rng: Rng, part_count: int = 1) -> Image.Image:
    """The union of `part_count` outlines, scaled to fill a square of SPRITE_SIZE."""
    mask = Image.new("L", (2 * SPRITE_SIZE, 2 * SPRITE_SIZE))
    for _ in range(part_count):
        scale, shift = (1, 0) if part_count == 1 else (rng.uniform(0.25, 1, 2), rng.uniform(-0.7, 0.7, 2))
        points = (sample_outline(rng) + shift) * scale
        ImageDraw.Draw(mask).polygon(((points / 1.7 + 1) * SPRITE_SIZE).ravel().tolist(), 255)
    return mask.resize((SPRITE_SIZE, SPRITE_SIZE), Image.Resampling.BILINEAR, mask.getbbox())


def sample_aspect_ratio(rng: Rng, maximum: float = 3) -> float:
    return choose_option(rng, [1, rng.uniform(1, 1.5), rng.uniform(1, maximum)]) ** choose_option(rng, [-1, 1])


def stretch_sprite(sprite: Image.Image, aspect_ratio: float) -> Image.Image:
    size = (round(sprite.width * min(aspect_ratio, 1)), round(sprite.height / max(aspect_ratio, 1)))
    return sprite.resize(size, Image.Resampling.BILINEAR)


def paint_sprite(mask: Image.Image, body: np.ndarray, marking: np.ndarray, pattern: str, seed: int) -> Image.Image:
    """`seed` fixes the pattern's parameters and the shading, so that two sprites can differ in color only."""
    rng = np.random.default_rng(seed)
    rim, rim_width, slope, gloss = rng.uniform([-0.5, 0.05, 0, -40], [0.15, 0.5, 0.3, 50])
    depth = distance_transform_edt(np.pad(np.asarray(mask) > 127, 1))[1:-1, 1:-1]
    depth, (y, x) = depth / depth.max(), np.indices(depth.shape) / SPRITE_SIZE
    shading = (1 + rim * np.exp(-depth / rim_width)) * (1 + slope * (0.5 - y))
    shading *= 1 + rng.uniform(0, 0.08) * sample_smooth_noise(rng, mask.size, 20)
    highlight = max(gloss, 0) * np.exp(-((x - 0.38) ** 2 + (y - 0.32) ** 2) / 0.02)
    frequency = rng.uniform(18, 32)
    weights = {
        "plain": lambda: 0 * depth,
        "core": lambda: depth > 0.45,
        "stripes": lambda: np.sin(frequency * x) > 0,
        "halves": lambda: y + 0.1 * np.sin(9 * x) > 0.5,
        "mottled": lambda: sample_smooth_noise(rng, mask.size, 9) > 0.3,
        "dots": lambda: np.cos(frequency * x) + np.cos(frequency * y) > 0.9,
        "checks": lambda: np.sin(0.6 * frequency * x) * np.sin(0.6 * frequency * y) > 0,
        "rings": lambda: np.sin(12 * depth) < -0.2,
    }[pattern]()
    sprite = to_image((body + weights[..., None] * (marking - body)) * shading[..., None] + highlight[..., None])
    sprite.putalpha(mask)
    return sprite


def sample_blob(style: Style, mask: Image.Image | None = None, body: np.ndarray | None = None) -> Image.Image:
    rng = style.rng
    mask = sample_mask(rng, choose_option(rng, [1, 1, 1, 2, 3, 4])) if mask is None else mask
    body = style.sample_foreground_color() if body is None else body
    marking = (sample_contrasting_color(rng, style.is_gray, body) + body) / 2
    if rng.random() < 0.6:
        marking = style.sample_foreground_color()
    return paint_sprite(mask, body, marking, choose_option(rng, ("plain", *PATTERNS)), int(rng.integers(1 << 30)))


def sample_compound(style: Style) -> Image.Image:
    """One or two rows of a repeated part: loose, along a spine, or on a plate."""
    rng, part = style.rng, sample_blob(style)
    counts = np.array([rng.integers(2, 8), rng.integers(1, 3)])
    spacing = np.array([36, round(36 * choose_option(rng, [1, 1, rng.uniform(1, 2.5)]))])
    width, height = (counts * spacing).tolist()
    sprite, gap = Image.new("RGBA", (width, height)), rng.uniform(0, 0.25)
    if thickness := choose_option(rng, [0, 0.12, 0.12, 1]):
        margin = (1 - thickness) * height / 2
        ImageDraw.Draw(sprite).rectangle([0, margin, width, height - margin], to_ink(style.sample_foreground_color()))
    for cell in np.ndindex(*counts):
        size = spacing * (1 - gap) * rng.uniform(0.88, 1, 2)
        corner = spacing * cell + (spacing - size) / 2
        sprite.alpha_composite(part.resize(size.astype(int).tolist()), tuple(corner.astype(int).tolist()))
    return sprite.transpose(Image.Transpose.ROTATE_90) if rng.random() < 0.3 else sprite


def deform_sprite(sprite: Image.Image, rng: Rng, amount: float) -> Image.Image:
    """Warp by a smooth field whose standard deviation is `amount` times the sprite's width and height."""
    padding = int(3 * amount * max(sprite.size)) + 1
    padded = sprite.crop((-padding, -padding, sprite.width + padding, sprite.height + padding))
    rows, columns = np.indices(padded.size[::-1])
    rows = (rows + amount * sprite.height * sample_smooth_noise(rng, padded.size, 4)).clip(0, padded.height - 1)
    columns = (columns + amount * sprite.width * sample_smooth_noise(rng, padded.size, 4)).clip(0, padded.width - 1)
    warped = Image.fromarray(np.asarray(padded)[rows.astype(int), columns.astype(int)])
    return warped.crop(warped.getbbox())


def sample_distinct_sprites(
    sample: Callable[[], Image.Image], count: int, excluded: Sequence[Image.Image] = (), min_difference: float = 0.3
) -> list[Image.Image]:
    """At most `count` results of `sample` that differ from each other and from `excluded` at every rotation.

    Two sprites differ if at least the fraction `min_difference` of their union does, ignoring aspect ratio.
    """
    sprites: list[Image.Image] = []
    references = [_compute_thumbnails(sprite) for sprite in excluded]
    for _ in range(3 * count):
        if len(sprites) == count:
            break
        thumbnails = _compute_thumbnails(sprite := sample())
        if all(_measure_difference(thumbnails[0], reference) >= min_difference for reference in references):
            sprites.append(sprite)
            references.append(thumbnails)
    return sprites


def _compute_thumbnails(sprite: Image.Image) -> np.ndarray:
    """Premultiplied RGBA [rotation, y, x, 4], each cropped to its extent."""
    padded = sprite.convert("RGBa").resize((40, 40), Image.Resampling.BOX).crop((-9, -9, 49, 49))
    rotations = [padded.rotate(degrees) for degrees in range(0, 360, 15)]
    size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    return np.array([np.asarray(each.resize(size, Image.Resampling.BOX, each.getbbox())) for each in rotations], "i2")


def _measure_difference(thumbnail: np.ndarray, references: np.ndarray) -> float:
    difference = np.abs(references - thumbnail)
    is_opaque = np.minimum(references[..., 3], thumbnail[..., 3]) > 200
    differs = (difference[..., 3] > 127) | (is_opaque & (difference[..., :3].max(-1) > 50))
    union = np.maximum(references[..., 3], thumbnail[..., 3]) > 127
    return float((differs.sum((1, 2)) / union.sum((1, 2))).min())
