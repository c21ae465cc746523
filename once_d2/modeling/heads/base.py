"""The interface of heads, and their registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from once_d2.codes import ClassRecord, ClassStatistics, FeatureStatistics
from once_d2.codes.filters import LinearFilters
from once_d2.codes.space import compute_box_coverage

ONCE_HEAD_REGISTRY = Registry("ONCE_HEAD")
ONCE_HEAD_REGISTRY.__doc__ = "OnceHead classes, built as `cls(cfg, input_shape: dict[str, ShapeSpec])`."

Detections = tuple[Tensor, Tensor, Tensor]  # Boxes [N, 4], scores [N] and classes [N].


@dataclass(frozen=True)
class ClassInputs:
    """What a head may use of each class besides its code, in the order of the codes' flattened leading dimensions."""

    states: Sequence[Any]  # From `OnceHead.prepare_class`.
    example_counts: Tensor  # [C]
    size_priors: Tensor  # [C, 8], for the view that is searched, as `codes.sizes` describes them


class OnceHead(nn.Module, ABC):
    """Turns features and codes into boxes. The detections for one code must not depend on the other codes."""

    code_layout: str  # What a code's filters mean. Code sources name the layout that they make.
    num_filters: int  # F
    detections_per_class: int  # `class_batch.limit_low_scores` applies it; `detect` has no limit.
    uses_exemplars = False  # Whether it reads stored examples, and `descriptors.PIXELS` among the features.
    filters: LinearFilters | None = None  # If a code is all that lies between the features and the boxes.

    @abstractmethod
    def compute_heatmaps(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        class_inputs: ClassInputs | None = None,
    ) -> Tensor:
        """Each cell's score [B, C, H, W] from 0 to 1, for the arguments of `losses`."""

    @abstractmethod
    def losses(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        targets: Sequence[Instances],
        class_inputs: ClassInputs | None = None,
    ) -> dict[str, Tensor]:
        """Return the training losses by name.

        Args:
            features: backbone outputs [B, D, H, W].
            codes: [B, C, F, D + 1], the classes to detect in each image.
            targets: `gt_boxes` in pixels of the network's input, and `gt_classes` that index C. Any that
                the optional `gt_ignore` marks count neither as objects nor as background.
        """

    @abstractmethod
    def detect(
        self,
        features: Mapping[str, Tensor],
        feature_stats: FeatureStatistics,
        codes: Tensor,
        image_size: tuple[int, int],
        threshold: float = 0.0,
        class_inputs: ClassInputs | None = None,
    ) -> Instances:
        """Detect classes in one image.

        Args:
            features: one image's backbone outputs [1, D, H, W].
            codes: [C, F, D + 1]; C may be 0.
            image_size: height and width of the network's input, without padding.
            threshold: boxes that score less may be left out, if that saves time and changes no other box.

        Returns:
            Sorted by score: `pred_boxes` in those pixels, `scores`, and `pred_classes` into C.
        """

    def compute_presence_mask(
        self, features: Mapping[str, Tensor], feature_stats: FeatureStatistics, codes: Tensor, class_inputs: ClassInputs
    ) -> Tensor:
        """Return [C, H, W] for the arguments of `detect`: false where a cheap test shows that a class is absent."""
        return codes.new_ones(len(codes), *features[feature_stats.feature].shape[2:], dtype=torch.bool)

    def prepare_class(
        self, record: ClassRecord, statistics: ClassStatistics, code: Tensor, feature_stats: FeatureStatistics
    ) -> Any:
        """Return the head's precomputed state for one class. It is passed back in `ClassInputs.states`."""
        return None

    def add_class_negatives(self, states: Sequence[Any]) -> Sequence[Any]:
        """The states for joint scoring, in which each class has the other classes' examples as negatives."""
        return states

    # Only the head of version 1 models overrides the rest.

    def extend_feature_statistics(self, feature_stats: FeatureStatistics) -> None:  # noqa: B027
        """Register further buffers on the model's code space."""

    def extend_statistics(self, statistics: ClassStatistics, feature_stats: FeatureStatistics) -> ClassStatistics:
        """The statistics that a code is solved from."""
        return statistics

    compute_box_statistics: Callable[..., Tensor] | None = None


def cat_detections(parts: Sequence[Detections]) -> Detections:
    """Concatenate the boxes, scores and classes of `parts`."""
    boxes, scores, classes = map(torch.cat, zip(*parts, strict=True))
    return boxes, scores, classes


def sort_by_score(parts: Sequence[Detections], image_size: tuple[int, int]) -> Instances:
    """Return the detections of all `parts` by descending score, for an image of `image_size` (height, width)."""
    boxes, scores, classes = cat_detections(parts)
    detections = Instances(image_size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
    return detections[scores.argsort(descending=True, stable=True)]


def make_empty_detections(like: Tensor) -> Detections:
    """Return no detections, on the device of `like`."""
    return like.new_zeros(0, 4), like.new_zeros(0), like.new_zeros(0, dtype=torch.int64)


def split_ignored(
    targets: Sequence[Instances], num_classes: int, grid: tuple[int, int], stride: int
) -> tuple[Sequence[Instances], Tensor | None]:
    """Return `targets` without `gt_ignore` boxes, and the mask [B, C, H * W] of cells that those touch, or None."""
    if not targets[0].has("gt_ignore"):
        return targets, None
    masks = []
    for target in targets:
        ignore_mask = target[target.gt_ignore]
        coverage = compute_box_coverage(ignore_mask.gt_boxes.tensor / stride, *grid).flatten(1)
        masks.append(
            coverage.new_zeros(num_classes, coverage.shape[1]).index_add(0, ignore_mask.gt_classes, coverage) > 0
        )
    return [target[~target.gt_ignore] for target in targets], torch.stack(masks)
