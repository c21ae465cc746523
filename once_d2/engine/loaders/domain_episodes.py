"""The exemplar head's batches: groups of augmented views, with episodes drawn within one domain."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable

from once_d2.codes.ridge import Ridge
from once_d2.data import Dataset
from once_d2.data.datasets.domains import Domain, cache_images, split_domains
from once_d2.data.transforms.domain_views import Rng, ViewSampler
from once_d2.errors import LabelError, ModelError
from once_d2.modeling import ONCE, ExemplarHead

from .base import LOADER_REGISTRY, LoaderOptions, TrainDataset
from .episode_sampler import EpisodeOptions, EpisodeSampler
from .initialization import copy_matching_weights, fit_training_statistics

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 100
_CLOSE_UP_FRACTION = 0.375  # Of the views, if there are close-ups.


@LOADER_REGISTRY.register()
class DomainEpisodes(TrainDataset):
    @configurable
    def __init__(
        self,
        *,
        options: LoaderOptions,
        base_dataset: Dataset,
        domains: Sequence[Domain],
        probabilities: np.ndarray,
        episode_options: EpisodeOptions,
        views_per_group: int,
        view_cells: int,
        stride: int,
        initial_weights: str,
    ):
        """`base_dataset` supplies the base classes. `probabilities` has one entry for each of `domains`."""
        super().__init__(options)
        self.base_dataset = base_dataset
        self.domains = domains
        self.probabilities = probabilities
        self.episode_options = episode_options
        self.views_per_group = views_per_group
        self.view_cells = view_cells
        self.stride = stride
        self.initial_weights = initial_weights

    @classmethod
    def from_config(cls, cfg: CfgNode, parts: Sequence[Dataset], model: ONCE) -> dict[str, Any]:
        if not isinstance(model.head, ExemplarHead) or type(model.code_source) is not Ridge:
            raise ModelError("The loader DomainEpisodes needs MODEL.ONCE.HEAD ExemplarHead and CODE_SOURCE ridge.")
        keys, datasets = cfg.DATALOADER.EPISODES, [*parts, *map(Dataset.from_catalog, cfg.DATASETS.PRACTICE)]
        weights = [dict(keys.DATASET_WEIGHTS).get(dataset.name, 1.0) for dataset in datasets]
        if min(weights) <= 0:
            raise ModelError(f"DATALOADER.EPISODES.DATASET_WEIGHTS must be positive, got {keys.DATASET_WEIGHTS}.")
        domains: list[Domain] = []
        probabilities = []
        for dataset, weight in zip(datasets, weights, strict=True):
            if not (added := split_domains(dataset, domains[-1].index + 1 if domains else 0)):
                raise LabelError(f"{dataset.name} has no box to train on.")
            logger.info("%s has %d domains, with the weight %s", dataset.name, len(added), weight)
            domain_weights = np.array([domain.sampling_weight for domain in added])
            probabilities.append(weight / sum(weights) * domain_weights / domain_weights.sum())
            domains += added
        cache_images(domains, keys.IMAGE_CACHE_GB * 1e9)
        return {
            "options": LoaderOptions.from_config(cfg),
            "base_dataset": Dataset.concatenate(parts),
            "domains": domains,
            "probabilities": np.concatenate(probabilities),
            "episode_options": EpisodeOptions(keys.SHOTS, keys.CLASSES_PER_VIEW, keys.MAX_EXAMPLES),
            "views_per_group": keys.VIEWS_PER_GROUP,
            "view_cells": keys.VIEW_CELLS,
            "stride": model.code_space.stride,
            "initial_weights": "" if cfg.MODEL.WEIGHTS else cfg.MODEL.ONCE.EXEMPLAR_HEAD.INITIAL_WEIGHTS,
        }

    def initialize(self, model: ONCE) -> None:
        if self.initial_weights:
            copy_matching_weights(model, self.initial_weights)
        fit_training_statistics(model, self.base_dataset, self.view_cells * self.stride)

    def __getitem__(self, index: int) -> dict[str, Any]:
        rng = self.make_rng(index)
        domain = self.domains[rng.choice(len(self.domains), p=self.probabilities)]
        # A domain with too few images for a group fills its two halves with separate augmentations.
        half = self.views_per_group // 2
        counts = [half, self.views_per_group - half] if 1 < len(domain.records) <= half else [self.views_per_group]
        parts = [self._sample_part(domain, count, half * part_index, rng) for part_index, count in enumerate(counts)]
        group = {key: torch.from_numpy(np.concatenate([part[key] for part in parts])) for key in parts[0]}
        return group | {"domain": torch.tensor(domain.index)}

    def _sample_part(self, domain: Domain, view_count: int, first_view: int, rng: Rng) -> dict[str, np.ndarray]:
        for _ in range(_MAX_ATTEMPTS):
            sampler = ViewSampler(domain, rng, self.view_cells, self.stride)
            close_up_count = sampler.has_close_ups * round(_CLOSE_UP_FRACTION * view_count)
            views = [sampler.sample_view(index < close_up_count) for index in range(view_count)]
            if arrays := EpisodeSampler(views, sampler.labels, self.episode_options, rng).sample_episodes(first_view):
                return arrays
        raise LabelError(f"The images beside {domain.records[0]['file_name']} have no box large enough for an example.")
