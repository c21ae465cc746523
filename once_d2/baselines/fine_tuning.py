"""Ordinary training, continued with new outputs for the new classes."""

import torch
from torch import Tensor

from once_d2.codes.class_store import get_codes
from once_d2.data import Dataset
from once_d2.data.transforms.augmentation import TrainMapper
from once_d2.engine.loaders.base import LoaderOptions
from once_d2.engine.loaders.images import Images
from once_d2.modeling.code_generators.learned import LearnedCodes

from .tuning import Baseline, fine_tune_model


class FineTuning(Baseline):
    """Needs only Stage I's part of a model. Old classes stay in the loss, with no positive example."""

    def get_initial_code(self) -> Tensor:
        """Return the code [F, D + 1] that a new class starts from."""
        return torch.stack(list(get_codes(self.classes).values())).mean(0)

    def learn(self, support: Dataset, training_data: Dataset, options: LoaderOptions) -> None:
        codes = get_codes(self.classes) | dict.fromkeys(support.class_names, self.get_initial_code())
        self.model.learned_codes = LearnedCodes(names=list(codes), codes=torch.stack(list(codes.values())))
        self.model.learned_codes.shared.requires_grad_(False)  # Each class has its own filters, as in CenterNet.
        images = Images(options=options, dataset=training_data.with_classes(list(codes)), mapper=TrainMapper(self.cfg))
        fine_tune_model(self.model, images, self.learning_rate)
        self.classes = self.model.eval().solver.solve_classes(self.model.learned_codes.make_records())
