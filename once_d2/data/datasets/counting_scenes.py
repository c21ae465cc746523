"""Generated images and videos with exact counts, masks and tracks, for examples, tests and the counting benchmark.

No model is trained on them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import find_objects

# For each shape: its height divided by its width, and its RGB color.
SHAPES = {
    "coin": (1.0, (200, 160, 60)),
    "seed": (0.6, (150, 90, 50)),
    "washer": (1.0, (175, 185, 195)),
    "tile": (0.7, (60, 120, 200)),
}
BELT_CLASSES = ("coin", "washer", "tile")

_SUPERSAMPLING = 3
_BELT_SIZE = (480, 270)
_BELT_OBJECT_SIZE = 40
_LANE_CENTERS = (55, 135, 215)


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    instance_map: np.ndarray  # int32 [H, W]: 0 for the background, else 1 + the object's index.

    def compute_boxes(self) -> dict[int, list[int]]:
        """By object index, x0, y0, x1, y1 in pixels of each visible part."""
        return {
            index: [slices[1].start, slices[0].start, slices[1].stop, slices[0].stop]
            for index, slices in enumerate(find_objects(self.instance_map))
            if slices
        }


def generate_pile(shape: str, count: int, seed: int, object_size: int = 28, margin: int = 60) -> Scene:
    """`count` objects of one of `SHAPES`, each touching its neighbors in a randomly rotated lattice.

    Args:
        object_size: an object's width in pixels.
        margin: the width in pixels of the background around the pile.
    """
    rng = np.random.default_rng(seed)
    radius = math.isqrt(count) + 2
    columns, rows = np.mgrid[-radius:radius, -radius:radius].reshape(2, -1)
    row_spacing = SHAPES[shape][0] * (1 if shape == "tile" else math.sqrt(3) / 2)
    lattice = object_size * (columns + rows % 2 / 2 + 1j * rows * row_spacing)
    nearest = np.argsort(np.abs(lattice) * rng.uniform(1, 1.15, len(lattice)))[:count]
    angle = rng.uniform(0, math.pi)
    centers = lattice[nearest] * np.exp(1j * angle) + rng.normal(0, 0.02 * object_size, (count, 2)) @ [1, 1j]
    centers += complex(margin - centers.real.min(), margin - centers.imag.min()) + object_size * (0.5 + 0.5j)
    size = [math.ceil(each.max() + object_size / 2 + margin) for each in (centers.real, centers.imag)]
    canvas = _Canvas(_generate_texture(rng, size[0], size[1]))
    for index, center in enumerate(centers):
        width, shade = object_size * rng.uniform(0.97, 1.05), rng.uniform(0.8, 1.15)
        canvas.draw_object(index, shape, center, width, angle + rng.normal(0, 0.05), shade)
    return canvas.to_scene()


class Belt:
    """A video of `BELT_CLASSES` objects that enter on the left, pass under a bar, and leave on the right.

    Every object is completely visible in several frames. The bar is wider than an object.

    Attributes:
        object_classes: the class name of each object.
        line: x0, y0, x1, y1 of a counting line behind the bar.
    """

    frame_rate = 10.0
    line = (360.0, 0.0, 360.0, 270.0)

    def __init__(self, seed: int, frame_count: int = 60):
        rng = np.random.default_rng(seed)
        self.frame_count = frame_count
        self._speed = rng.uniform(8, 14)  # Pixels per frame.
        self._bar = (220, 220 + round(_BELT_OBJECT_SIZE * rng.uniform(1.1, 1.5)))
        self._texture = _generate_texture(rng, *_BELT_SIZE)
        min_start = 3 * _BELT_OBJECT_SIZE - self._speed * (frame_count - 1)
        centers = []
        for lane_center in _LANE_CENTERS:
            x = rng.uniform(200, 330)
            while x > min_start:
                centers.append(complex(x, lane_center + rng.uniform(-12, 12)))
                x -= _BELT_OBJECT_SIZE * rng.uniform(1.4, 5)
        self._start_centers = np.array(centers)
        self._angles, self._shades = rng.uniform(0, math.pi, len(centers)), rng.uniform(0.85, 1.1, len(centers))
        self.object_classes: list[str] = rng.choice(BELT_CLASSES, len(centers)).tolist()

    def compute_distances_past_line(self) -> np.ndarray:
        """[objects]: how many pixels each center is to the right of `line` in the last frame."""
        return self._start_centers.real + self._speed * (self.frame_count - 1) - self.line[0]

    def render_frame(self, frame_index: int) -> Scene:
        offset = self._speed * frame_index
        canvas = _Canvas(Image.fromarray(np.roll(np.asarray(self._texture), round(offset), 1)))
        for index, center in enumerate(self._start_centers + offset):
            shape = self.object_classes[index]
            canvas.draw_object(index, shape, center, _BELT_OBJECT_SIZE, self._angles[index], self._shades[index])
        scene = canvas.to_scene()
        scene.image.paste((25, 25, 28), (self._bar[0], 0, self._bar[1], _BELT_SIZE[1]))
        scene.instance_map[:, slice(*self._bar)] = 0
        return scene

    def render_images(self) -> Iterator[Image.Image]:
        return (self.render_frame(index).image for index in range(self.frame_count))

    def sample_examples(self, class_name: str, shots: int) -> list[tuple[Image.Image, list[list[int]]]]:
        """Up to `shots` (image, [box]) pairs of completely visible objects, for `Detector.enroll`."""
        examples = []
        for frame_index in range(0, self.frame_count, 5):
            scene = self.render_frame(frame_index)
            for index, box in scene.compute_boxes().items():
                is_complete = 0 < box[0] < box[2] < self._bar[0] or self._bar[1] < box[0] < box[2] < _BELT_SIZE[0]
                if is_complete and self.object_classes[index] == class_name:
                    examples.append((scene.image, [box]))
        return examples[:: max(len(examples) // shots, 1)][:shots]


class _Canvas:
    """Points are complex numbers x + iy, in pixels of the final image."""

    def __init__(self, background: Image.Image):
        size = background.width * _SUPERSAMPLING, background.height * _SUPERSAMPLING
        self._background = background.resize(size, Image.Resampling.NEAREST)
        self._image, self._instance_map = self._background.copy(), Image.new("I", size)

    def draw_object(self, index: int, shape: str, center: complex, width: float, angle: float, shade: float) -> None:
        aspect_ratio, color = SHAPES[shape]
        unit = np.exp(2j * np.pi * np.arange(48) / 48)
        if shape == "tile":
            unit = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])
        outline = (unit.real + 1j * aspect_ratio * unit.imag) * width / 2 * np.exp(1j * angle)

        def to_vertices(scale: float) -> list[float]:
            return ((center + scale * outline) * _SUPERSAMPLING).view(float).tolist()

        image, instance_map = ImageDraw.Draw(self._image), ImageDraw.Draw(self._instance_map)
        instance_map.polygon(to_vertices(1), index + 1)
        for scale, brightness in [(1, 0.55), (0.9, 0.9), (0.7, 1.0), (0.45, 0.55 if shape == "washer" else 1.1)]:
            image.polygon(to_vertices(scale), tuple(min(round(value * shade * brightness), 255) for value in color))
        if shape == "washer":
            hole = to_vertices(0.38)
            image.polygon(hole, self._background.getpixel((0, 0)))
            instance_map.polygon(hole, 0)

    def to_scene(self) -> Scene:
        centers = slice(_SUPERSAMPLING // 2, None, _SUPERSAMPLING)
        return Scene(self._image.reduce(_SUPERSAMPLING), np.asarray(self._instance_map)[centers, centers].copy())


def _generate_texture(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    noise = rng.integers(60, 85, (height // 8 + 1, width // 8 + 1, 1)) + rng.integers(-8, 8, 3)
    return Image.fromarray(noise.astype(np.uint8)).resize((width, height))
