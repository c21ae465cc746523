"""Augmented square views of one domain. They share most of their augmentation, which thus makes a new domain."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..datasets.domains import Domain

type Rng = np.random.Generator

MAX_TARGETS = 128  # Of one class in one view.

_MIN_VISIBILITY = 0.15  # The fraction of a box's area that must lie in a view for the box to be kept.
_LABEL_COUNT_PROBS = (0.35, 0.35, 0.2, 0.1)  # Of 1, 2, 3 and 4 classes that the views are chosen for.
_MIN_MOSAIC_IMAGES = 32  # With fewer, the views would repeat images, and no view could supply another's examples.
_CLOSE_UP_PROB = 0.06
_MERGE_PROB = 0.1  # Two classes become one, which then has dissimilar instances.
# All classes of a small domain become one, so that instances may differ from every example.
_MERGE_ALL_PROB, _MAX_MERGED_CLASSES = 0.25, 16
_BOX_BIAS_PROB = 0.35
_FIXED_SIZE_PROB = 0.05
_COLOR_TRANSFORM_PROB = 0.35
_STRETCH_PROB = 0.2  # One axis is enlarged 1.5 to 3 times, since few datasets have long, thin objects.


@dataclass(frozen=True)
class View:
    pixels: np.ndarray  # uint8 [side, side, 3]
    color_transform: np.ndarray  # [3, 4]: an affine map of RGB from 0 to 1, not yet applied
    boxes: np.ndarray  # [N, 4]: x0, y0, x1, y1 in cells, clipped to the view
    classes: np.ndarray  # [N]
    visibilities: np.ndarray  # [N]: the fraction of each box's area that lies in the view
    sources: set[int]  # The domain's images that it shows.
    is_close_up: bool


@dataclass(frozen=True)
class _BoxBias:
    """A simulated annotator's systematic deviation from the tight box."""

    scales: np.ndarray  # [2]
    shifts: np.ndarray  # [2], in box sizes
    noise: float  # The standard deviation of an edge, in box sizes.
    fixed_size: np.ndarray | None  # [2], in the image's pixels

    def apply(self, boxes: np.ndarray, rng: Rng) -> np.ndarray:
        sizes = boxes[:, 2:] - boxes[:, :2]
        centers = (boxes[:, 2:] + boxes[:, :2]) / 2 + self.shifts * sizes
        sizes = self.scales * (sizes if self.fixed_size is None else self.fixed_size.clip(0.7 * sizes, 2 * sizes))
        errors = self.noise * rng.normal(size=boxes.shape).clip(-2, 2) * np.tile(sizes, 2)
        return np.concatenate([centers - sizes / 2, centers + sizes / 2], 1) + errors


class ViewSampler:
    """Draws one augmentation of `domain` from `rng`. `labels` are the classes that its views tend to show."""

    def __init__(self, domain: Domain, rng: Rng, cell_count: int, stride: int):
        self.domain, self.rng, self.cell_count, self.stride = domain, rng, cell_count, stride
        self.labels = self._sample_labels()
        self.merged_labels = self.labels[-1:] if rng.random() < _MERGE_PROB else []
        if len(domain.labels) <= _MAX_MERGED_CLASSES and rng.random() < _MERGE_ALL_PROB:
            self.merged_labels = domain.labels
        self.has_close_ups = rng.random() < _CLOSE_UP_PROB
        self.zoom, self.grid = self._sample_scale()
        self.stretch = rng.permutation([1, rng.uniform(1.5, 3) if rng.random() < _STRETCH_PROB else 1])
        self.zoom_jitter = rng.choice([0.05, 0.15, 0.35])
        self.flips, self.transposes = rng.random(2) < (0.5, 0.08), rng.random() < 0.15
        self.has_random_flips = rng.random() < 0.25
        self.color_transform, self.gain_jitter = self._sample_color_transform(), rng.choice([0.02, 0.12])
        self.box_biases = {
            label: self._sample_box_bias(label) for label in self.labels if rng.random() < _BOX_BIAS_PROB
        }
        self._used_images: set[int] = set()

    def sample_view(self, is_close_up: bool) -> View:
        grid = int(self.rng.choice([1, 3])) if is_close_up else self.grid
        side = self.cell_count * self.stride
        edges = np.linspace(0, side, grid + 1).round().astype(int)
        pixels, tables, sources = np.empty((side, side, 3), np.uint8), [], set()
        for row, column in np.ndindex(grid, grid):
            label = self.labels[self.rng.integers(len(self.labels))]
            index = self._sample_image(
                label if is_close_up or self.rng.random() < (0.85 if grid == 1 else 0.5) else None
            )
            (x0, x1), (y0, y1) = edges[column : column + 2], edges[row : row + 2]
            tile, table = self._crop_tile(index, label, np.array([x1 - x0, y1 - y0]), is_close_up)
            pixels[y0:y1, x0:x1] = tile
            table[:, :4] = (table[:, :4] + (x0, y0, x0, y0)) / self.stride
            tables.append(table)
            sources.add(index)
        table = np.concatenate(tables)
        if self.transposes:
            pixels, table[:, :4] = pixels.transpose(1, 0, 2), table[:, [1, 0, 3, 2]]
        classes = np.where(np.isin(table[:, 4], self.merged_labels), self.labels[0], table[:, 4]).astype(int)
        gains = np.exp(self.rng.normal(0, self.gain_jitter) + self.rng.normal(0, self.gain_jitter / 4, (3, 1)))
        return View(pixels, gains * self.color_transform, table[:, :4], classes, table[:, 5], sources, is_close_up)

    def _sample_labels(self) -> list[int]:
        labels, probabilities = self.domain.labels, self.domain.label_probabilities
        count = 1 + self.rng.choice(len(_LABEL_COUNT_PROBS), p=_LABEL_COUNT_PROBS)
        indices = self.rng.choice(len(labels), min(count, len(labels)), replace=False, p=probabilities)
        if self.rng.random() < 0.6:  # Classes that are listed together are often related, as COCO's are.
            neighbors = (indices[0] + self.rng.permutation([-3, -2, -1, 1, 2, 3])) % len(labels)
            indices = np.array(list(dict.fromkeys([indices[0], *neighbors]))[:count])
        return [labels[index] for index in indices]

    def _sample_scale(self) -> tuple[float, int]:
        """The zoom, and the side of the mosaic. Small objects are enlarged, as they are at test time."""
        sizes, counts = [], []
        for index in self.rng.choice(self.domain.class_images[self.labels[0]], 12):
            boxes, record = (
                self.domain.boxes[index][self.domain.classes[index] == self.labels[0]],
                self.domain.records[index],
            )
            sizes.append(
                np.sqrt(np.median((boxes[:, 2:] - boxes[:, :2]).prod(1))) / min(record["height"], record["width"])
            )
            counts.append(len(boxes))
        size = max(np.median(sizes) * self.cell_count, 0.1)
        zoom = np.clip(np.exp(self.rng.uniform(np.log(1.3), np.log(3.2))) / size, 1, 2.5)
        zoom = max(zoom, np.sqrt(1.2 * max(counts) / MAX_TARGETS))
        fits_mosaic = 4 * max(counts) <= MAX_TARGETS and len(self.domain.records) >= _MIN_MOSAIC_IMAGES
        if zoom == 1 and size > 3.5 and fits_mosaic and self.rng.random() < 0.2:
            return 1.0, 3 if size > 10 and self.rng.random() < 0.25 else 2
        return zoom * (self.rng.uniform(1, 1.6) if zoom < 2 and self.rng.random() < 0.35 else 1), 1

    def _sample_color_transform(self) -> np.ndarray:
        rng, matrix, offset = self.rng, np.eye(3), np.zeros(3)
        if rng.random() < _COLOR_TRANSFORM_PROB:
            matrix = np.full((3, 3), 1 / 3) if rng.random() < 0.3 else matrix[rng.permutation(3)]
            contrast = rng.uniform(0.5, 1.1) * (-1 if rng.random() < 0.15 else 1)
            matrix, offset = contrast * matrix, 0.5 - contrast / 2 + rng.normal(0, 0.05, 3)
        return np.c_[matrix, offset]

    def _sample_box_bias(self, label: int) -> _BoxBias:
        rng, fixed_size = self.rng, None
        if rng.random() < _FIXED_SIZE_PROB / _BOX_BIAS_PROB:
            index = rng.choice(self.domain.class_images[label])
            boxes = self.domain.boxes[index][self.domain.classes[index] == label]
            fixed_size = np.full(2, np.median((boxes[:, 2:] - boxes[:, :2]).max(1)))
        scales = np.exp(np.clip(rng.normal(0.1, 0.15), -0.15, 0.6) + rng.normal(0, 0.05, 2))
        return _BoxBias(scales, rng.normal(0, 0.025, 2), float(rng.choice([0.0, 0.0, 0.02, 0.04])), fixed_size)

    def _sample_image(self, label: int | None) -> int:
        """An image with `label`, if there is one that no view shows yet."""
        pools = [self.domain.class_images.get(-1 if label is None else label, []), range(len(self.domain.records))]
        candidates = [pool[index] for pool in pools if pool for index in self.rng.integers(len(pool), size=8)]
        index = next((each for each in candidates if each not in self._used_images), candidates[0])
        self._used_images.add(index)
        return index

    def _crop_tile(self, index: int, label: int, size: np.ndarray, is_close_up: bool) -> tuple[np.ndarray, np.ndarray]:
        """Pixels of `size` (width, height), and a row for each box: its corners in them, class and visibility."""
        rng, image = self.rng, self.domain.load_image(index)
        shape, boxes, classes = np.array(image.size), self.domain.boxes[index].copy(), self.domain.classes[index]
        for biased_label, bias in self.box_biases.items():
            boxes[classes == biased_label] = bias.apply(boxes[classes == biased_label], rng).clip(0, np.tile(shape, 2))
        zoom = self.zoom * self.stretch * np.exp(abs(rng.normal(0, self.zoom_jitter)) + rng.normal(0, 0.02, 2))
        extent = np.minimum(shape.min() * (shape / shape.min()).clip(max=2) ** 0.4 / zoom, shape)
        origin, candidates = rng.random(2) * (shape - extent), boxes[classes == label]
        if len(candidates):
            box = candidates[rng.integers(len(candidates))]
            if is_close_up:
                extent = np.minimum(max((box[2:] - box[:2]).max() * rng.uniform(1, 1.7), 24), shape)
            origin = (box[2:] - extent + rng.random(2) * (box[:2] - box[2:] + extent)).clip(0, shape - extent)
        region = np.concatenate([origin, np.minimum(origin + extent, shape)])
        tile = np.asarray(image.resize(size.tolist(), Image.Resampling.BILINEAR, tuple(region.tolist())))

        moved = (boxes - np.tile(origin, 2)) * np.tile(size / extent, 2)
        for axis, is_flipped in enumerate(self.flips ^ (self.has_random_flips and rng.random() < 0.5, False)):
            if is_flipped:
                tile, moved[:, [axis, axis + 2]] = np.flip(tile, 1 - axis), size[axis] - moved[:, [axis + 2, axis]]
        clipped = moved.clip(0, np.tile(size, 2))
        sides = clipped[:, 2:] - clipped[:, :2]
        visibilities = sides.prod(1) / (moved[:, 2:] - moved[:, :2]).prod(1).clip(min=1e-6)
        return tile, np.c_[clipped, classes, visibilities][(visibilities > _MIN_VISIBILITY) & (sides.min(1) > 2)]
