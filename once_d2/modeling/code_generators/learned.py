"""Stage I's codes: parameters, learned for each base class together with the extractor."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from once_d2.codes import (
    CODE_SOURCE_REGISTRY,
    ClassRecord,
    ClassStatistics,
    CodeSource,
    FeatureStatistics,
    SupportSample,
)
from once_d2.codes.filters import CENTER_LAYOUT, GRID_LAYOUT, LinearFilters
from once_d2.errors import LabelError, ModelError
from once_d2.utils.metadata import get_class_names

from ..heads.linear.code import scale_residuals

LEARNED = "learned"


@CODE_SOURCE_REGISTRY.register()
class Learned(CodeSource):
    """Stores a trained code: its statistics are the code itself."""

    code_layout = (CENTER_LAYOUT, GRID_LAYOUT)

    def observe(self, sample: SupportSample, space: FeatureStatistics) -> ClassStatistics:
        raise _make_enrollment_error()

    def merge(self, earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
        raise _make_enrollment_error()

    def solve(self, statistics: ClassStatistics, space: FeatureStatistics) -> Tensor:
        return statistics["code"]


def _make_enrollment_error() -> LabelError:
    return LabelError(
        "Learned codes come from training and take no examples. A new class needs another source, such as ridge, "
        "and a name that none of the base classes has."
    )


def learns_codes(cfg: CfgNode) -> bool:
    """Return whether the config trains the base classes' codes as parameters."""
    return bool(cfg.MODEL.ONCE.CODE_SOURCE == LEARNED or cfg.MODEL.ONCE.LEARNED.ENABLED)


class LearnedCodes(nn.Module):
    """Each code is a shared part plus a class-specific residual, `own`, so that rare classes gain from common ones."""

    held_out: Tensor  # bool [C]
    gain: Tensor

    @configurable
    def __init__(
        self, *, names: Sequence[str], codes: Tensor, held_out: Sequence[str] = (), gain: Tensor | None = None
    ):
        """One code for each of `names`.

        Args:
            codes: [C, F, D + 1], the initial values.
            held_out: classes that get a code but send no gradient to shared parameters, for validation.
            gain: as in LinearFilters.
        """
        super().__init__()
        if unknown := sorted(set(held_out) - set(names)):
            raise ModelError(f"MODEL.ONCE.LEARNED.HELD_OUT names classes that are not trained on: {unknown}.")
        self.names = list(names)
        self.register_buffer("gain", codes.new_ones(()) if gain is None else gain.clone(), persistent=False)
        codes = codes / self.gain
        self.shared = nn.Parameter(codes.mean(0))
        self.own = nn.Parameter((codes - codes.mean(0)) / scale_residuals(torch.ones_like(codes)))
        mask = torch.tensor([name in held_out for name in names], device=codes.device)
        self.register_buffer("held_out", mask, persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode, filters: LinearFilters) -> dict[str, Any]:
        names = cfg.MODEL.ONCE.LEARNED.CLASSES or get_class_names(cfg.DATASETS.TRAIN)
        codes = filters.initial_code.expand(len(names), -1, -1)
        return {"names": names, "codes": codes, "held_out": cfg.MODEL.ONCE.LEARNED.HELD_OUT, "gain": filters.gain}

    def forward(self) -> Tensor:
        """Return the codes [C, F, D + 1]."""
        shared = torch.where(self.held_out[:, None, None], self.shared.detach(), self.shared)
        return self.gain * (shared + scale_residuals(self.own))

    def make_records(self) -> dict[str, ClassRecord]:
        """Return the current codes as class records, by name."""
        codes = self().detach()
        return {name: ClassRecord(LEARNED, 0, {"code": code}) for name, code in zip(self.names, codes, strict=True)}
