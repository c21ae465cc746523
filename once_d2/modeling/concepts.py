"""The article's pooled branch: an auxiliary loss on image-level labels, which need no boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn
from torch.nn import functional as F

from once_d2.codes.filters import LinearFilters

_PRIOR_LOGIT = -4.0


class ConceptBranch(nn.Module):
    """Predicts which of the annotated classes, and which of `concepts`, an image shows."""

    @configurable
    def __init__(self, *, num_classes: int, concepts: Sequence[str], filters: LinearFilters, weight: float):
        super().__init__()
        self.num_classes, self.weight, self.channels = num_classes, weight, filters.class_channels
        self.columns = {name: column for column, name in enumerate(concepts, num_classes)}
        gains = filters.gain[0, self.channels]
        self.gain = gains.mean().item()
        self.predictor = nn.Linear(len(gains), num_classes + len(concepts))
        nn.init.constant_(self.predictor.bias, _PRIOR_LOGIT)

    @classmethod
    def from_config(cls, cfg: CfgNode, class_names: Sequence[str], filters: LinearFilters) -> dict[str, Any]:
        keys = cfg.MODEL.ONCE.LEARNED
        return {
            "num_classes": len(class_names),
            "concepts": keys.CONCEPTS,
            "filters": filters,
            "weight": keys.CONCEPT_WEIGHT,
        }

    def forward(self, cells: Tensor, images: Sequence[Mapping[str, Any]]) -> Tensor:
        """Return the loss on cells [B, H, W, D]. An image without "concepts" has no loss on them."""
        targets = torch.zeros(len(images), self.predictor.out_features)
        is_labeled = torch.ones_like(targets)
        for row, image in enumerate(images):
            targets[row, image["instances"].gt_classes.cpu()] = 1
            is_labeled[row, self.num_classes :] = image.get("concepts") is not None
            for name, probability in (image.get("concepts") or {}).items():
                if name in self.columns:
                    targets[row, self.columns[name]] = probability
        logits = self.predictor(self.gain * cells[..., self.channels].mean((1, 2))).float()
        total = F.binary_cross_entropy_with_logits(logits, targets.to(logits), is_labeled.to(logits), reduction="sum")
        return self.weight * total / len(images)
