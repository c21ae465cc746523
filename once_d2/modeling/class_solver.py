"""Computing, from a class's stored record, the parameters that a head detects it with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from once_d2.codes import ClassRecord, ClassStatistics, CodeSource
from once_d2.codes.box_calibration import solve_box_calibration
from once_d2.codes.class_store import ClassParameters
from once_d2.codes.source import RESPONSES
from once_d2.errors import LabelError

from .network import Network


@dataclass(frozen=True, eq=False)
class ClassSolver:
    network: Network
    default_source: str  # The name of `network.code_source`.
    build_source: Callable[[str, str], CodeSource]  # From a name and a code layout; cached.
    calibrates_boxes: bool  # Whether to measure and apply `codes.box_calibration`.

    def get_source(self, name: str) -> CodeSource:
        """The code source `name` for the network's head."""
        if name == self.default_source:
            return self.network.code_source
        return self.build_source(name, self.network.head.code_layout).to(self.network.device)

    def get_keypoint_source(self, name: str) -> CodeSource:
        """The source for the keypoints of a class from the source `name`. It has the layout RESPONSES for any head."""
        is_compatible = self.network.head.code_layout == RESPONSES
        return self.get_source(name) if is_compatible else self.build_source("ridge", RESPONSES)

    def move_to_device(self, statistics: ClassStatistics) -> ClassStatistics:
        """Return `statistics` on the network's device."""
        return {key: value.to(self.network.device) for key, value in statistics.items()}

    def solve_code(self, source: str, statistics: ClassStatistics) -> Tensor:
        """The code [F, D + 1]. It is differentiable in the source's parameters."""
        head, feature_stats = self.network.head, self.network.code_space
        with torch.autocast(self.network.device.type, enabled=False):
            code = self.get_source(source).solve(
                head.extend_statistics(self.move_to_device(statistics), feature_stats), feature_stats
            )
        return code.expand(head.num_filters, -1)

    def solve_class(self, name: str, record: ClassRecord) -> ClassParameters:
        """Raises LabelError, with `name` in the message, if the result is not finite."""
        head, feature_stats = self.network.head, self.network.code_space
        statistics, exemplars = self.move_to_device(record.statistics), record.exemplars
        size_sums = torch.zeros(3, 4, dtype=torch.float64) if record.size_sums is None else record.size_sums
        if exemplars:
            statistics = exemplars.add_to_statistics(statistics, feature_stats, with_negatives=not head.uses_exemplars)
            size_sums = size_sums + exemplars.sum_sizes()
        code = self.solve_code(record.source, statistics)
        keypoint_codes = record.keypoints.solve(self.get_keypoint_source(record.source)) if record.keypoints else None
        if not code.isfinite().all() or (keypoint_codes and not keypoint_codes.filters.isfinite().all()):
            raise LabelError(f"The code source {record.source!r} gave a non-finite code for the class {name!r}.")
        with torch.autocast(self.network.device.type, enabled=False):
            state = head.prepare_class(record, statistics, code, feature_stats)
        box_statistics = record.box_statistics
        if head.uses_exemplars and exemplars and exemplars.find_indices("positive"):
            box_statistics = exemplars.sum_box_statistics()
        return ClassParameters(
            record,
            code,
            size_sums,
            state,
            solve_box_calibration(box_statistics) if self.calibrates_boxes and box_statistics is not None else None,
            keypoint_codes,
        )

    @torch.no_grad()
    def solve_classes(self, records: Mapping[str, ClassRecord]) -> dict[str, ClassParameters]:
        """`solve_class` for each of `records`, without gradients."""
        return {name: self.solve_class(name, record) for name, record in records.items()}
