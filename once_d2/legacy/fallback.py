"""Detecting the classes that store too few examples for the exemplar head with the guided head of release 0.1.0.

Those are version 1 classes, base classes, and the classes of code sources that do not accept stored examples.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.structures import Instances
from torch import Tensor

from once_d2 import model_zoo
from once_d2.checkpoint import OnceCheckpointer
from once_d2.codes import ClassRecord
from once_d2.codes.class_store import Classes, ClassParameters
from once_d2.data.media.images import ImageLike
from once_d2.inference.predictor import Predictor
from once_d2.modeling import ONCE

_SUFFICIENT_EXAMPLE_COUNT = 10  # With this many stored positives, the size of a class's summary does not matter.


def needs_fallback(record: ClassRecord) -> bool:
    """Whether the stored positives of `record` are few, and fewer than those that it only summarizes."""
    stored_count = sum(example.kind == "positive" for example in record.stored_examples)
    return stored_count < min(record.examples - stored_count, _SUFFICIENT_EXAMPLE_COUNT)


@dataclass(frozen=True, kw_only=True)
class FallbackPredictor(Predictor):
    """The fallback's scores are mapped, piecewise linearly, so that its default threshold becomes this model's."""

    load_fallback: Callable[[], Predictor]  # Cached.
    _solutions: WeakKeyDictionary[ClassParameters, ClassParameters] = field(default_factory=WeakKeyDictionary)

    def detect_batch(
        self, batch: Sequence[Mapping[str, Any]], classes: Classes, threshold: float = 0.0, *, joint: bool = False
    ) -> list[Instances]:
        legacy = {name: self._solve_class(name, each) for name, each in classes.items() if needs_fallback(each.record)}
        own = {name: each for name, each in classes.items() if name not in legacy}
        results = super().detect_batch(batch, own, threshold, joint=joint)
        if not legacy:
            return results
        fallback, indices = self.load_fallback(), {name: index for index, name in enumerate(classes)}
        own_labels, legacy_labels = (torch.tensor([indices[name] for name in names]).long() for names in (own, legacy))
        knots, fallback_knots = ([0, each.default_threshold, 1] for each in (self, fallback))
        # Rounded down, so that the comparison below decides on a score that equals the threshold.
        fallback_threshold = math.floor(1e4 * np.interp(threshold, knots, fallback_knots)) / 1e4
        fallback_batch = [fallback.mapper(inputs["original"]) for inputs in batch]
        for index, added in enumerate(fallback.detect_batch(fallback_batch, legacy, fallback_threshold)):
            results[index].pred_classes = own_labels[results[index].pred_classes]
            added.pred_classes = legacy_labels[added.pred_classes]
            added.scores = torch.from_numpy(np.interp(added.scores, fallback_knots, knots)).float()
            merged = Instances.cat([results[index], added[added.scores >= threshold]])
            results[index] = merged[merged.scores.argsort(descending=True, stable=True)]
        return results

    def compute_heatmap(self, image: ImageLike, parameters: ClassParameters) -> Tensor:
        if needs_fallback(parameters.record):
            return self.load_fallback().compute_heatmap(image, self._solve_class("a class", parameters))
        return super().compute_heatmap(image, parameters)

    @torch.no_grad()
    def _solve_class(self, name: str, parameters: ClassParameters) -> ClassParameters:
        if parameters not in self._solutions:
            self._solutions[parameters] = self.load_fallback().model.solver.solve_class(name, parameters.record)
        return self._solutions[parameters]


def get_fallback_config(cfg: CfgNode) -> CfgNode:
    """The config of MODEL.ONCE.FALLBACK_MODEL, with the device, runtime and third-party keys of `cfg`."""
    fallback = model_zoo.get_trained_config(cfg.MODEL.ONCE.FALLBACK_MODEL, cfg.MODEL.DEVICE)
    fallback.MODEL.ONCE.update({key: cfg.MODEL.ONCE[key] for key in ("PRECISION", "RUNTIME", "EXTRA")})
    return fallback


def build_predictor(cfg: CfgNode, model: ONCE) -> Predictor:
    """The fallback model, if `cfg` names one, is loaded when a class first needs it. It shares the backbone."""
    predictor = Predictor.from_config(cfg, model)
    if not cfg.MODEL.ONCE.FALLBACK_MODEL:
        return predictor
    fallback_cfg = get_fallback_config(cfg)

    @cache
    def load_fallback() -> Predictor:
        with torch.random.fork_rng(devices=[]):
            fallback = build_model(fallback_cfg).eval()
        OnceCheckpointer(fallback).load(fallback_cfg.MODEL.WEIGHTS)
        fallback.backbone = model.backbone
        return Predictor.from_config(fallback_cfg, fallback)

    return FallbackPredictor(**vars(predictor), load_fallback=load_fallback)
