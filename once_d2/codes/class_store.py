"""Solved classes, and the module that stores class records in a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .fingerprint import check_fingerprint
from .keypoints import KeypointCodes
from .records import MANIFEST, ClassRecord, pack_records, unpack_records


@dataclass(frozen=True, eq=False)
class ClassParameters:
    """All that detection needs of a class, computed from its record."""

    record: ClassRecord
    code: Tensor  # [F, D + 1]
    size_sums: Tensor  # [3, 4], as `sizes` describes them
    head_state: Any  # From `OnceHead.prepare_class`.
    box_calibration: Tensor | None  # From `solve_box_calibration`.
    keypoint_codes: KeypointCodes | None


# By name, in the order that `pred_classes` indexes. Never mutated, so a reference to one is a snapshot.
type Classes = Mapping[str, ClassParameters]


def get_records(classes: Classes) -> dict[str, ClassRecord]:
    """The record of each class, by name."""
    return {name: each.record for name, each in classes.items()}


def get_codes(classes: Classes) -> dict[str, Tensor]:
    """The code [F, D + 1] of each class, by name."""
    return {name: each.code for name, each in classes.items()}


class ClassStore(nn.Module):
    """Holds the records of a model's base classes in its state dict. Enrollment never changes it."""

    def __init__(self, fingerprint: str):
        super().__init__()
        self.fingerprint = fingerprint
        self.records: dict[str, ClassRecord] = {}  # Replaced on every change, never mutated.

    @property
    def names(self) -> list[str]:
        return list(self.records)

    # An empty store has no keys, so a checkpointer that compares shapes accepts any number of classes for it.
    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        if self.records:
            destination |= {prefix + key: value for key, value in pack_records(self.records, self.fingerprint).items()}

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
        self.records = {}
        if prefix + MANIFEST in state_dict:
            records, fingerprint = unpack_records({key.removeprefix(prefix): v for key, v in state_dict.items()})
            check_fingerprint(fingerprint, self.fingerprint)
            self.records = records
