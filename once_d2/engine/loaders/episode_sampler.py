"""Choosing, for each view of one domain, the classes to search for and their examples in the other views."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from once_d2.data.transforms.domain_views import MAX_TARGETS, Rng, View
from once_d2.modeling.view_groups import MAX_POSITIVES

BOXES_PER_VIEW = 16  # That may serve as examples.

_MAX_NEGATIVES = 20
_NEGATIVE_COUNTS = (0, 0, 0, 0, 0, 2, 6, 20, 20, 20)
_MIN_EXAMPLE_VISIBILITY, _MIN_TARGET_VISIBILITY = 0.75, 0.35
_SAME_IMAGE_PROB = 0.12  # The examples may come from the image that is searched, as when counting.
_ADJACENT_PROB = 0.3  # Users often box a few neighbors, which resemble each other more than the other instances.
_FOREIGN_PROB = 0.2  # For each of a view's classes but the first.
_CODE_ONLY_PROB, _PARTLY_STORED_PROB = 0.12, 0.03
_MISLABELED_NEGATIVES_PROB = 0.03  # Users may enroll one kind of object under two names.
_NO_SIZE_PRIOR_PROB = 0.3  # For a class without stored examples.
_SIZE_AMBIGUITY_PROB = 0.15


@dataclass(frozen=True)
class EpisodeOptions:
    """config.py describes these, under DATALOADER.EPISODES."""

    shots: Sequence[int]
    classes_per_view: int
    max_examples: int


class EpisodeSampler:
    def __init__(self, views: Sequence[View], labels: Sequence[int], options: EpisodeOptions, rng: Rng):
        """`labels` are the preferred classes."""
        self.views, self.labels, self.options, self.rng = views, labels, options, rng
        self.example_boxes = np.tile(np.array([0, 0, 1, 1], np.float32), (len(views), BOXES_PER_VIEW, 1))
        self.example_classes = np.full((len(views), BOXES_PER_VIEW), -1)
        for view, boxes, classes in zip(views, self.example_boxes, self.example_classes, strict=True):
            indices = self._select_examples(view)
            selected = view.boxes[indices]
            noise = rng.normal(0, 0.01, selected.shape) * np.tile(selected[:, 2:] - selected[:, :2], 2)
            boxes[: len(indices)], classes[: len(indices)] = selected + noise, view.classes[indices]

    def sample_episodes(self, first_view: int) -> dict[str, np.ndarray] | None:
        """The group's arrays, as `modeling.view_groups` describes them, for views numbered from `first_view`.

        None if no view has a box that can serve as an example.
        """
        if (self.example_classes < 0).all():
            return None
        rows = [
            [self._sample_pair(index, class_index) for class_index in range(self.options.classes_per_view)]
            for index in range(len(self.views))
        ]
        arrays = {key: np.array([[pair[key] for pair in row] for row in rows]) for key in rows[0][0]}
        arrays["example_indices"] += first_view * BOXES_PER_VIEW
        return arrays | {
            "views": np.stack([view.pixels for view in self.views]),
            "color_transforms": np.array([view.color_transform for view in self.views], np.float32),
            "example_boxes": self.example_boxes,
        }

    def _select_examples(self, view: View) -> np.ndarray:
        """Indices of the view's boxes, taking the classes in turn."""
        is_usable = (view.visibilities > _MIN_EXAMPLE_VISIBILITY) & (
            (view.boxes[:, 2:] - view.boxes[:, :2]).min(1) > 0.3
        )
        indices = self.rng.permutation(np.flatnonzero(is_usable))
        classes = view.classes[indices]
        ranks = np.tril(classes[:, None] == classes).sum(1)
        return indices[np.argsort(ranks - 2.5 * np.isin(classes, self.labels), kind="stable")[:BOXES_PER_VIEW]]

    def _sample_pair(self, view_index: int, class_index: int) -> dict[str, np.ndarray]:
        rng, view = self.rng, self.views[view_index]
        is_support = np.array([other.sources.isdisjoint(view.sources) for other in self.views])
        if any(other.is_close_up for other in self.views):
            is_support &= [other.is_close_up for other in self.views]
        candidates = np.where(is_support[:, None], self.example_classes, -1)
        is_same_image = rng.random() < _SAME_IMAGE_PROB and (self.example_classes[view_index] >= 0).any()
        if is_same_image:
            candidates = np.where((np.arange(len(self.views)) == view_index)[:, None], self.example_classes, -1)
        if (candidates < 0).all():
            candidates = self.example_classes
        label = self._sample_label(view, candidates, prefers_present=class_index == 0)

        # At most a few examples come from one view, unless the views are too few to supply the shots.
        positives = rng.permutation(np.flatnonzero(candidates == label))
        views = positives // BOXES_PER_VIEW
        ranks = np.tril(views[:, None] == views).sum(1) - 1
        order = np.lexsort((rng.permutation(len(self.views))[views], ranks // rng.choice([1, 3])))
        shots = min(int(rng.choice(self.options.shots)), MAX_POSITIVES, self.options.max_examples)
        if is_same_image or ((views == views[0]).sum() > 2 and rng.random() < _ADJACENT_PROB):
            positives = self._sort_by_distance(positives[views == views[0]])[: min(shots, rng.integers(2, 7))]
        else:
            positives = positives[order[:shots]]
        is_mislabeled = rng.random() < _MISLABELED_NEGATIVES_PROB
        is_negative = (candidates >= 0) & ((candidates != label) | is_mislabeled)
        negatives = np.setdiff1d(np.flatnonzero(is_negative), positives)
        priorities = rng.random(len(negatives)) - 0.5 * np.isin(candidates.flat[negatives], self.labels)
        negatives = negatives[
            np.argsort(priorities)[: _MAX_NEGATIVES if is_mislabeled else int(rng.choice(_NEGATIVE_COUNTS))]
        ]

        negatives = negatives[: self.options.max_examples - len(positives)]
        padding = (0, self.options.max_examples - len(positives) - len(negatives))
        indices = np.pad(np.concatenate([positives, negatives]), padding)
        labels = np.pad(np.repeat([1, -1], [len(positives), len(negatives)]), padding)
        is_stored, mode = np.ones(len(labels), bool), rng.random()
        if mode < _CODE_ONLY_PROB:
            is_stored[: len(positives) if rng.random() < 0.2 else None] = False
        elif mode < _CODE_ONLY_PROB + _PARTLY_STORED_PROB:
            is_stored[int(rng.integers(1, 4)) : len(positives)] = False
        ambiguity = abs(rng.normal(0, 0.6)) * (rng.random() < _SIZE_AMBIGUITY_PROB)

        targets, is_ignored = np.zeros((MAX_TARGETS, 4), np.float32), np.zeros(MAX_TARGETS, bool)
        instances = np.flatnonzero(view.classes == label)[:MAX_TARGETS]
        targets[: len(instances)] = view.boxes[instances]
        is_ignored[: len(instances)] = view.visibilities[instances] < _MIN_TARGET_VISIBILITY
        return {
            "example_indices": indices,
            "labels": labels,
            "is_stored": is_stored,
            "targets": targets,
            "is_ignored": is_ignored,
            "size_errors": np.array([ambiguity * rng.choice([-1, 1, rng.uniform(-1, 1)]), ambiguity], np.float32),
            "has_size_prior": np.array(mode >= _CODE_ONLY_PROB * _NO_SIZE_PRIOR_PROB),
            "is_foreign": np.array(class_index > 0 and rng.random() < _FOREIGN_PROB),
        }

    def _sort_by_distance(self, indices: np.ndarray) -> np.ndarray:
        """Sort `indices`, into all views' example boxes, by their boxes' distance from the first."""
        boxes = self.example_boxes.reshape(-1, 4)[indices]
        return indices[np.linalg.norm(boxes - boxes[0], axis=1).argsort(kind="stable")]

    def _sample_label(self, view: View, candidates: np.ndarray, *, prefers_present: bool) -> int:
        labels, counts = np.unique(candidates[candidates >= 0], return_counts=True)
        instance_counts = (labels[:, None] == view.classes).sum(1)
        weights = counts**0.75 * np.where(np.isin(labels, self.labels), 3, 1)
        weights *= np.where(instance_counts > 0, 100 if prefers_present else 0.3, 1)
        weights *= np.where(instance_counts > MAX_TARGETS, 1e-6, 1)
        return int(self.rng.choice(labels, p=weights / weights.sum()))
