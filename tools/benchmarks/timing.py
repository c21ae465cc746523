"""The workload and the timing functions that the cases share."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from once_d2.data import Dataset, read_labels
from once_d2.detector import Detector

Rows = list[dict[str, Any]]

# A child's peak memory would count its parent's memory at the fork, so a small process starts it.
_MEASURE_PROGRAM = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Workload:
    support_file: Path
    test_file: Path
    models: list[str]  # The cases that time only one take the first.
    image_count: int  # Of the test set.
    stream_length: int
    with_baseline: bool
    temporary_directory: Path

    @cached_property
    def support(self) -> Dataset:
        return read_labels(self.support_file).filter_annotated()

    @cached_property
    def test(self) -> Dataset:
        dataset = read_labels(self.test_file)
        return dataset.with_records(dataset.records[: self.image_count])

    @property
    def images(self) -> list[str]:
        return [record["file_name"] for record in self.test.records]

    def create_detector(self, model: str) -> Detector:
        detector = Detector.load(model)
        detector.enroll_dataset(self.support_file)
        return detector

    def get_class_file(self, model: str) -> Path:
        if not (path := self.temporary_directory / f"{Path(model).name}.classes").exists():
            self.create_detector(model).save_classes(path)
        return path


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_interleaved(functions: Mapping[Any, Callable[[Any], object]], items: Iterable[Any]) -> dict[Any, float]:
    """Return each function's mean seconds per item. The calls alternate, so that system load affects all equally."""
    rounds = [{key: time_call(function, item) for key, function in functions.items()} for item in items]
    return {key: fmean(each[key] for each in rounds) for key in functions}


def measure_command(*command: object) -> dict[str, float]:
    """Run `command` and return its wall time and peak memory. Linux only."""
    start = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-S", "-c", _MEASURE_PROGRAM, *map(str, command)])
    return {"seconds": time.perf_counter() - start, "peak MB": int(kilobytes) // 1000}
