"""The examples that a class stores individually, and their reduction to a code source's statistics.

Shapes: P classes; J examples; L backbone levels; D channels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from once_d2.utils.precision import disable_autocast
from once_d2.utils.tensor_fields import TensorFields

from .box_calibration import compute_box_statistics
from .context import CONTEXT, NEGATIVES, is_dissimilar_to_example
from .descriptors import Appearance, Descriptors, average_parts, cluster_cells
from .moments import ClassStatistics
from .prototype import compute_object_mean, compute_object_statistics, sum_object_statistics
from .sizes import sum_sizes
from .space import FeatureStatistics

type Kind = Literal["positive", "negative", "unlabelled"]

LABELS: dict[Kind, int] = {"positive": 1, "negative": -1, "unlabelled": 0}


@dataclass(frozen=True)
class Example:
    """Where one stored example came from."""

    kind: Kind
    image: str | None  # The path that was given, or None for an image in memory.
    box: tuple[float, ...] | None  # x0, y0, x1, y1 in pixels of the upright image; None for an unlabeled image.
    image_size: tuple[int, int]  # Height and width.
    digest: str = field(default="", compare=False, repr=False)  # Of the pixels; evaluation refuses such an image.


@dataclass(frozen=True, eq=False)
class Context(TensorFields):
    """Clusters of the cells outside the examples' boxes."""

    centroids: Tensor  # [..., M, L, D]
    counts: Tensor  # [..., M], in cells

    @disable_autocast
    def merge_clusters(self) -> "Context":
        """[P, M] clusters to [P, 48], which bounds the rank of the solves that use them."""
        centroids, assignments = cluster_cells(self.centroids, self.counts, CONTEXT.rank)
        return Context(centroids, assignments.sum(1))


@dataclass(frozen=True, eq=False)
class ExampleTensors(TensorFields):
    """Descriptors and contexts [J] as a class file stores them, on the CPU. docs/formats.md lists the types."""

    parts: Tensor
    part_scales: Tensor
    layouts: Tensor
    colors: Tensor
    log_contrasts: Tensor
    log_sizes: Tensor
    context: Tensor
    context_scales: Tensor
    context_counts: Tensor
    predicted_boxes: Tensor  # In the image's pixels: the head's own box for the example, or zeros if it has none.

    @classmethod
    def encode(cls, descriptors: Descriptors, context: Context, predicted_boxes: Tensor) -> Self:
        appearance = descriptors.appearance.map_tensors(Tensor.half).get_fields()
        (parts, part_scales), (centroids, scales) = _quantize(descriptors.parts), _quantize(context.centroids)
        encoded = cls(
            parts,
            part_scales,
            context=centroids,
            context_scales=scales,
            context_counts=context.counts,
            predicted_boxes=predicted_boxes,
            **appearance,
        )
        return encoded.map_tensors(Tensor.cpu)

    def decode_descriptors(self, device: torch.device) -> Descriptors:
        """Return the fp32 descriptors [J] on `device`."""
        appearance = Appearance(self.layouts, self.colors, self.log_contrasts, self.log_sizes)
        return Descriptors(self.parts * self.part_scales, appearance).map_tensors(
            lambda x: x.to(device, torch.float32).contiguous()
        )

    def decode_context(self, device: torch.device) -> Context:
        """Of all the examples together: [1, 48]."""
        context = Context(self.context * self.context_scales, self.context_counts)
        return context.map_tensors(lambda values: values.flatten(0, 1)[None].to(device)).merge_clusters()


@dataclass(frozen=True, eq=False)
class Exemplars:
    """One or more. Each row depends only on its own image and box, so deleting it undoes its enrollment exactly."""

    examples: tuple[Example, ...]
    tensors: ExampleTensors
    levels: tuple[str, ...]  # The backbone outputs that the descriptors were made from.

    @classmethod
    def cat(cls, items: Sequence[Self]) -> Self:
        examples = tuple(example for item in items for example in item.examples)
        return cls(examples, ExampleTensors.cat([item.tensors for item in items]), items[0].levels)

    @property
    def labels(self) -> Tensor:
        """[J], from `LABELS`."""
        return torch.tensor([LABELS[example.kind] for example in self.examples])

    def find_indices(self, *kinds: Kind) -> list[int]:
        return [index for index, example in enumerate(self.examples) if example.kind in kinds]

    def select(self, indices: Sequence[int]) -> "Exemplars | None":
        """None if `indices` is empty."""
        if not indices:
            return None
        return Exemplars(tuple(self.examples[index] for index in indices), self.tensors[list(indices)], self.levels)

    def sum_sizes(self) -> Tensor:
        """The size sums [3, 4] of the positives."""
        positives = [example for example in self.examples if example.kind == "positive"]
        boxes = torch.tensor([example.box for example in positives]).view(-1, 4)
        return sum_sizes(boxes, torch.tensor([example.image_size for example in positives]).view(-1, 2).prod(1).sqrt())

    def sum_box_statistics(self) -> Tensor:
        """The box statistics [3, 7] of the positives, as `box_calibration` describes them."""
        statistics = torch.zeros(3, 7)
        for index in self.find_indices("positive"):
            example, predicted = self.examples[index], self.tensors.predicted_boxes[index, None]
            statistics += compute_box_statistics(
                torch.tensor([example.box]),
                predicted if predicted.any() else None,
                math.sqrt(math.prod(example.image_size)),
            )
        return statistics

    def add_to_statistics(
        self, summary: ClassStatistics, feature_stats: FeatureStatistics, *, with_negatives: bool
    ) -> ClassStatistics:
        """Return ridge's statistics for these examples together with those in `summary`, which may be empty."""
        device = feature_stats.mean.device
        descriptors, labels = self.tensors.decode_descriptors(device), self.labels.to(device)
        statistics = dict(summary)
        if self.find_indices("positive"):
            statistics |= sum_object_statistics(summary, summarize_positives(descriptors, labels, feature_stats))
        if self.tensors.context_counts.any():
            example = compute_object_mean(statistics).float() if "object_sum" in statistics else feature_stats.mean
            added = summarize_context(self.tensors.decode_context(device)[0], example, feature_stats)
            statistics |= CONTEXT.merge(summary, added)
        if with_negatives:
            objects = average_parts(descriptors.parts[:, -1])
            statistics |= NEGATIVES.merge(summary, NEGATIVES.estimate(objects, (labels < 0).float()))
        return statistics


def compute_example_weights(log_sizes: Tensor) -> Tensor:
    """[...] from log sizes [..., 2] in cells. A small box weighs less, since its cells are mostly background."""
    return (0.5 * log_sizes.mean(-1).clamp(max=1.5)).exp()


@disable_autocast
def summarize_positives(descriptors: Descriptors, labels: Tensor, feature_stats: FeatureStatistics) -> ClassStatistics:
    """The `object_` keys [...] for descriptors and labels [..., J]."""
    objects, areas = average_parts(descriptors.parts[..., -1, :, :]), descriptors.appearance.log_sizes.sum(-1).exp()
    return compute_object_statistics(objects, areas, (labels > 0).float(), feature_stats)


@disable_autocast
def summarize_context(context: Context, example: Tensor, feature_stats: FeatureStatistics) -> ClassStatistics:
    """The `context_` keys [...] for clusters [..., M], without those that resemble the mean example [..., D]."""
    centroids = context.centroids[..., -1, :]
    counts = context.counts * is_dissimilar_to_example(example, centroids, context.counts, feature_stats)
    fractions = F.normalize(counts, p=1, dim=-1)[..., None]
    mean = (fractions * centroids).sum(-2)
    factor = fractions.sqrt() * (centroids - mean[..., None, :])
    return {"context_count": counts.sum(-1).clamp(min=1e-3), "context_mean": mean, "context_factor": factor}


def _quantize(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """[..., D] to int8 [..., D] and fp32 scales [..., 1]."""
    scales = vectors.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (vectors / scales).round().to(torch.int8), scales
