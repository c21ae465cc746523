"""A class's stored examples as the head holds them. Codes are solved on first use, so loading many classes is fast."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from once_d2.codes.descriptors import (
    LAYOUT_SIZE,
    PART_COUNT,
    PIXEL_LAYOUT_COUNT,
    Appearance,
    Descriptors,
    average_parts,
)
from once_d2.codes.exemplars import Context, Exemplars

from .exemplar_code import ExemplarCode, solve_exemplar_code
from .image_encoder import Whitening

_DUPLICATE_COSINE = 0.99  # Above this, another class's example is the same box under a second name.


@dataclass(frozen=True, eq=False)
class ClassState:
    whitening: Whitening
    exemplars: Exemplars | None
    find_negatives: Callable[[], list[Exemplars]] = list  # Positives of other classes, for joint scoring.

    @cached_property
    def code(self) -> ExemplarCode:
        """[1]"""
        return solve_states([self])

    @cached_property
    def positive_directions(self) -> Tensor:
        """[K, L * D]: the whitened mean of each positive example, at unit length."""
        mean = self.whitening.mean
        if not (positives := self.exemplars and self.exemplars.select(self.exemplars.find_indices("positive"))):
            return mean.new_zeros(0, mean.numel())
        means = average_parts(positives.tensors.decode_descriptors(mean.device).parts)
        return F.normalize(F.normalize(self.whitening(means[:, :, None]), dim=-1).flatten(1), dim=1)

    def decode(self) -> tuple[Descriptors, Tensor, Context]:
        """The descriptors and labels [J], where J is at least 1, and the context [1, 48]."""
        (level_count, _, channel_count), zeros = self.whitening.mean.shape, self.whitening.mean.new_zeros
        device, stored = self.whitening.mean.device, self.exemplars
        context = Context(zeros(1, 1, level_count, channel_count), zeros(1, 1)).merge_clusters()
        annotated = stored and stored.select(stored.find_indices("positive", "negative"))
        labeled = ([(annotated, annotated.labels)] if annotated else []) + [
            (each, -each.labels) for each in self.find_negatives()
        ]
        if not labeled:
            layouts = zeros(1, level_count + PIXEL_LAYOUT_COUNT, LAYOUT_SIZE, LAYOUT_SIZE)
            appearance = Appearance(layouts, zeros(1, PART_COUNT, 3), zeros(1, 2), zeros(1, 2))
            return Descriptors(zeros(1, level_count, PART_COUNT, channel_count), appearance), zeros(1).long(), context
        if stored and stored.find_indices("positive"):
            context = stored.tensors.decode_context(device)
        descriptors = Descriptors.cat([each.tensors.decode_descriptors(device) for each, _ in labeled])
        return descriptors, torch.cat([labels for _, labels in labeled]).to(device), context


def solve_states(states: Sequence[ClassState]) -> ExemplarCode:
    """The codes [len(states)], padded to the largest number of examples."""
    descriptors, labels, contexts = zip(*(state.decode() for state in states), strict=True)
    example_count = max(map(len, labels))

    def pad(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(example_count - len(values), *values.shape[1:])])[None]

    padded = Descriptors.cat([each.map_tensors(pad) for each in descriptors])
    return solve_exemplar_code(states[0].whitening, padded, torch.cat(list(map(pad, labels))), Context.cat(contexts))


@lru_cache(1)
def make_joint_states(states: tuple[ClassState, ...], negative_count: int) -> list[ClassState]:
    """Give each class that stores positives the `negative_count` nearest positives of the other classes."""
    directions = torch.cat([state.positive_directions for state in states])
    sources = [
        (state.exemplars, index)
        for state in states
        if state.exemplars
        for index in state.exemplars.find_indices("positive")
    ]

    def find_negatives(state: ClassState) -> list[Exemplars]:
        cosines = (state.positive_directions @ directions.T).amax(0)
        candidates = (cosines < _DUPLICATE_COSINE).nonzero()[:, 0]
        nearest = candidates[cosines[candidates].argsort(descending=True, stable=True)[:negative_count]]
        selected = (sources[index][0].select([sources[index][1]]) for index in nearest.tolist())
        return [each for each in selected if each]

    return [
        ClassState(state.whitening, state.exemplars, partial(find_negatives, state))
        if len(state.positive_directions)
        else state
        for state in states
    ]
