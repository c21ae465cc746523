"""Similarities between boxes and examples. Nothing here has trainable parameters."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from once_d2.codes.descriptors import LAYOUT_INTERIOR, PART_COUNT, PIXEL_LAYOUT_COUNT, Appearance, average_parts
from once_d2.utils.tensor_fields import TensorFields

_SIMILARITIES_PER_LEVEL = 10


def get_similarity_count(level_count: int) -> int:
    return level_count * _SIMILARITIES_PER_LEVEL + 3 * (level_count + PIXEL_LAYOUT_COUNT) + 22


def get_kernel_count(level_count: int) -> int:
    return 2 * (level_count + 1) + 2


@dataclass(frozen=True, eq=False)
class ContextWhitening(TensorFields):
    """x ↦ (x - offset) S, where S = I - left right and S Sᵀ inverts I + rightᵀ right, the context's second moment."""

    offset: Tensor  # [P, L, 1, D]
    left: Tensor  # [P, L, D, rank]
    right: Tensor  # [P, L, rank, D]

    @classmethod
    def solve(cls, offset: Tensor, rows: Tensor) -> "ContextWhitening":
        """For rows [P, L, rank, D], by Andrews's square-root update, which needs one Cholesky factorization."""
        identity = torch.eye(rows.shape[2], device=rows.device, dtype=torch.float64)
        factor = torch.linalg.cholesky_ex(identity + rows.double() @ rows.double().mT)[0]
        core = torch.linalg.solve_triangular(factor + identity, identity, upper=False)
        core = torch.linalg.solve_triangular(factor.mT, core, upper=True)
        return cls(offset, rows.mT @ core.float(), rows)

    def whiten(self, vectors: Tensor) -> Tensor:
        """[P, L, M, D] to the same shape."""
        vectors = vectors - self.offset
        return vectors - vectors @ self.left @ self.right

    def make_filters(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [P, L, M, D] and biases [P, L, M] that give `whiten(x) · whitened` from x."""
        weights = whitened - whitened @ self.right.mT @ self.left.mT
        return weights, -(weights * self.offset).sum(-1)


@dataclass(frozen=True, eq=False)
class Templates(TensorFields):
    """Descriptors of M boxes or examples, normalized for comparison under one class's context."""

    global_means: Tensor  # [P, L, M, D], unit length, without context whitening
    means: Tensor  # [P, L, M, D], unit length
    parts: Tensor  # [P, L, M, 10, D], unit length
    log_norms: Tensor  # [P, L, M], of the means
    appearance: Appearance  # [P, M]


def make_templates(parts: Tensor, appearance: Appearance, context: ContextWhitening) -> Templates:
    """From globally whitened parts [P, L, M, 10, D]."""
    whitened = context.whiten(parts.flatten(2, 3)).reshape(parts.shape)
    means = average_parts(whitened)
    return Templates(
        global_means=F.normalize(average_parts(parts), dim=-1),
        means=F.normalize(means, dim=-1),
        parts=F.normalize(whitened, dim=-1),
        log_norms=(means.norm(dim=-1) + 0.1).log(),
        appearance=appearance,
    )


def compare_templates(boxes: Templates, examples: Templates) -> tuple[Tensor, Tensor]:
    """Compare each of R boxes with each of J examples.

    Returns:
        The similarities [P, R, J, get_similarity_count(L)], and the values [P, get_kernel_count(L), R, J] of those
        that are positive-definite kernels.
    """
    by_level = _compare_features(boxes, examples)
    by_layout = _compare_layouts(boxes.appearance.layouts, examples.appearance.layouts)
    others, color_kernel = _compare_appearance(boxes.appearance, examples.appearance)
    similarities = torch.cat([2 * by_level.permute(0, 2, 3, 1, 4).flatten(3), by_layout, others], -1)
    cosines = torch.cat([by_level[..., 1:3], by_level[..., 1:3].mean(1, keepdim=True)], 1)
    layout_count = boxes.appearance.layouts.shape[2]
    layout_kernel = by_layout[..., layout_count - PIXEL_LAYOUT_COUNT : layout_count].mean(-1) / 2
    kernels = [cosines.permute(0, 1, 4, 2, 3).flatten(1, 2), layout_kernel[:, None], color_kernel[:, None]]
    return similarities, torch.cat(kernels, 1)


def compute_chroma_gaps(boxes: Appearance, examples: Appearance, labels: Tensor) -> Tensor:
    """[P, R]: each box's chroma distance from its nearest positive, less the range of its distances from all of them.

    For `labels` [P, J]. It is large only where the positives share a color that the box lacks. A single positive does
    not show that, so the result is then 0 unless a negative is nearer.
    """
    first, second = (average_parts(_get_opponent_colors(each.colors))[..., 1:] for each in (boxes, examples))
    distances, labels = (first[:, :, None] - second[:, None]).norm(dim=-1), labels[:, None]
    positive, negative = (distances.masked_fill(labels != label, 4.0).amin(2) for label in (1, -1))
    gaps, counts = 2 * positive - (distances * (labels > 0)).amax(2), (labels > 0).sum(2)
    return gaps.clamp(min=0) * ((counts > 1) | ((counts > 0) & (negative < positive)))


def _get_opponent_colors(colors: Tensor) -> Tensor:
    """RGB [..., 3] to brightness, red - green, and yellow - blue."""
    red, green, blue = colors.unbind(-1)
    return torch.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue], -1)


def _compare_features(boxes: Templates, examples: Templates) -> Tensor:
    """[P, L, R, J, 10]"""
    pair_count, level_count, box_count = boxes.means.shape[:3]
    cosines = boxes.parts.flatten(2, 3) @ examples.parts.flatten(2, 3).transpose(2, 3)
    cosines = cosines.reshape(pair_count, level_count, box_count, PART_COUNT, -1, PART_COUNT).permute(3, 5, 0, 1, 2, 4)
    grid = cosines[:9, :9].contiguous().flatten(0, 1)  # Index 9 * (the box's part) + (the example's part).
    aligned = grid[::10]
    mirrored = torch.stack([grid[9 * part + part + 2 - 2 * (part % 3)] for part in range(9)])
    by_part = grid.reshape(9, 9, pair_count, level_count, box_count, -1)
    similarities = [
        boxes.global_means @ examples.global_means.transpose(2, 3),
        boxes.means @ examples.means.transpose(2, 3),
        aligned.mean(0),
        aligned.amin(0),
        mirrored.mean(0),
        3 * (aligned.mean(0) - grid.mean(0)),
        by_part.amax(1).mean(0),
        by_part.amax(0).mean(0),
        cosines[9, 9],
        boxes.log_norms[..., None] - examples.log_norms[:, :, None],
    ]
    return torch.stack(similarities, -1)


def _compare_layouts(boxes: Tensor, examples: Tensor) -> Tensor:
    """Layouts [P, R, K, 12, 12] and [P, J, K, 12, 12] to [P, R, J, 3 K + 4]; twice the interior correlation first."""

    def get_interior(layouts: Tensor) -> Tensor:
        return layouts[..., LAYOUT_INTERIOR, LAYOUT_INTERIOR]

    def standardize(maps: Tensor) -> Tensor:
        vectors = maps.flatten(3).transpose(1, 2)
        return F.normalize(vectors - vectors.mean(-1, keepdim=True), dim=-1, eps=1e-2)

    def pool_blocks(layouts: Tensor) -> Tensor:
        horizontal, vertical, distance = get_interior(layouts[:, :, -PIXEL_LAYOUT_COUNT:]).flatten(0, 1).unbind(1)
        blocks = F.avg_pool2d(torch.stack([(horizontal + vertical) / 2, distance], 1), 2)
        return blocks.reshape(layouts.shape[0], -1, 2, 16)

    first, second = (get_interior(layouts).flatten(3).transpose(1, 2) for layouts in (boxes, examples))
    products = first @ second.transpose(2, 3) / 64
    errors = first.square().mean(-1)[..., None] + second.square().mean(-1)[:, :, None] - 2 * products
    by_channel = [
        2 * standardize(get_interior(boxes)) @ standardize(get_interior(examples)).transpose(2, 3),
        2 * standardize(boxes) @ standardize(examples).transpose(2, 3),
        (errors.clamp(min=0) + 0.02).log() / 2 + 0.5,
    ]
    differences = pool_blocks(boxes)[:, :, None] - pool_blocks(examples)[:, None]
    return torch.cat([torch.cat(by_channel, 1).permute(0, 2, 3, 1), differences.amax(-1), differences.amin(-1)], -1)


def _compare_appearance(boxes: Appearance, examples: Appearance) -> tuple[Tensor, Tensor]:
    """Differences of color, contrast and shape [P, R, J, 18], and a Gaussian kernel on color [P, R, J]."""

    def subtract(first: Tensor, second: Tensor) -> Tensor:
        return first[:, :, None] - second[:, None]

    def compress(differences: Tensor) -> Tensor:
        return (differences.abs() + 0.015).log() / 2 + 1.2

    def get_shapes(log_sizes: Tensor) -> Tensor:
        aspect = log_sizes[..., 0] - log_sizes[..., 1]
        return torch.stack([aspect, aspect.abs(), log_sizes.mean(-1)], -1)

    colors = subtract(_get_opponent_colors(boxes.colors), _get_opponent_colors(examples.colors))
    mean = average_parts(colors)
    contrasts = subtract(boxes.log_contrasts, examples.log_contrasts)
    shapes = subtract(get_shapes(boxes.log_sizes), get_shapes(examples.log_sizes))
    differences = [
        compress(mean),
        compress(colors[..., :9, :].abs().mean(-2)),
        compress(mean - colors[..., 9, :]),
        4 * mean[..., :1],
        contrasts,
        contrasts.abs(),
        shapes,
        shapes[..., :1].abs(),
    ]
    return torch.cat(differences, -1), (-30 * mean.square().sum(-1)).exp()
