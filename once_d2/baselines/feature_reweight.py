"""Feature-Reweight (Kang et al., 2019) in the incremental form that the ONCE paper compares with."""

from dataclasses import replace

import torch
from detectron2.config import CfgNode
from torch import Tensor

from once_d2.codes import CODE_SOURCE_REGISTRY, ClassStatistics, FeatureStatistics
from once_d2.codes.class_store import get_records
from once_d2.codes.source import StageOneModel
from once_d2.data import Dataset
from once_d2.data.transforms.augmentation import TrainMapper
from once_d2.engine.loaders.base import LoaderOptions
from once_d2.engine.loaders.episodes import Episodes, TaskSampler
from once_d2.errors import ModelError
from once_d2.inference.enrollment import reenroll_classes
from once_d2.modeling import Generator

from .tuning import Baseline, TuningOptions, fine_tune_model

_BASE_SHOTS = 20  # Examples from which a base class's weights are averaged.


@CODE_SOURCE_REGISTRY.register()
class Reweighting(Generator):
    """A class is one weight for each feature channel, and all classes share the predictor that follows.

    Scaling the channels and then applying the predictor is the same as applying the scaled predictor: the code.
    """

    def __init__(self, cfg: CfgNode):
        super().__init__(cfg)
        self.to_code = torch.nn.Parameter(self.to_code.detach()[0, :-1].clone())  # [D, encoder channels]
        self.resting = torch.nn.Parameter(torch.ones(len(self.to_code)))

    @torch.no_grad()
    def start_from(self, model: StageOneModel) -> None:
        """Initialize so that every class gets the mean base code plus its semantic channels, as `Generator` does."""
        self.encoder.load_state_dict(model.backbone.encoder.state_dict())
        self.shared.copy_(model.stack_base_codes().mean(0))
        axes = self.encoder.semantic_axes
        first = len(self.resting) - len(axes)
        self.shared[:, first:-1] = torch.tensor([self.semantic_gain, 0, 0])[:, None]
        self.resting[first:], self.to_code[first:] = 0, axes

    def solve(self, statistics: ClassStatistics, space: FeatureStatistics) -> Tensor:
        weights = self.resting + self.to_code @ (statistics["pooled_sum"] / statistics["pooled_count"])
        return torch.cat([self.shared[:, :-1] * weights, self.shared[:, -1:]], 1)


class FeatureReweight(Baseline):
    """Fine-tunes the extractor, reweighting and predictor on the new classes, which also affects the old ones."""

    learning_rate = 3e-4

    def __init__(self, cfg: CfgNode, tuning: TuningOptions):
        super().__init__(cfg, tuning)
        if not isinstance(self.model.code_source, Reweighting):
            raise ModelError("The feature-reweight baseline needs a run of one of the configs named feature_reweight.")
        # Meta-training has made Stage I's base class codes stale.
        self.classes = reenroll_classes(self.predictor, {}, self.load_base_dataset().sample(_BASE_SHOTS, seed=0))

    def learn(self, support: Dataset, training_data: Dataset, options: LoaderOptions) -> None:
        keys = self.cfg.DATALOADER.EPISODES
        # One shot cannot be split, so the same images serve as support and queries.
        sampler = TaskSampler(
            training_data, classes=keys.CLASSES, shots=keys.SHOTS, queries_per_class=1, disjoint=False
        )
        episodes = Episodes(
            options=replace(options, batch_size=max(options.batch_size // keys.CLASSES, 1)),
            sampler=sampler,
            query_mapper=TrainMapper(self.cfg),
            support_mapper=self.predictor.mapper,
        )
        fine_tune_model(self.model, episodes, self.learning_rate)
        old_classes = self.model.eval().solver.solve_classes(get_records(self.classes))  # Under the new weights.
        self.classes = reenroll_classes(self.predictor, old_classes, support)
