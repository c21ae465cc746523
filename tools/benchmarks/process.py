"""The Python API in a new process: with and without `configure_process`, and with an empty cache."""

import os
import subprocess
import sys
from statistics import median

from .timing import Rows, Workload

_REPEAT_COUNT = 3
_DETECT_PROGRAM = """
import sys, time, once_d2
is_configured, model, classes, *images = sys.argv[1:]
if is_configured == "True":
    once_d2.configure_process()
detector = once_d2.Detector.load(model)
detector.load_classes(classes)
detector.detect(images[0])
wall_start, cpu_start = time.perf_counter(), time.process_time()
for image in images:
    detector.detect(image)
print((time.perf_counter() - wall_start) / len(images), (time.process_time() - cpu_start) / len(images))
"""
_LOAD_PROGRAM = """
import sys, time, once_d2
wall_start, cpu_start = time.perf_counter(), time.process_time()
once_d2.Detector.load(sys.argv[1])
print(time.perf_counter() - wall_start, time.process_time() - cpu_start)
"""


def benchmark_process(workload: Workload) -> Rows:
    """Seconds for `Detector.detect` on an image: the median of three alternating processes."""
    rows = []
    for model in workload.models:
        arguments = [model, workload.get_class_file(model), *workload.images]
        runs = [
            {flag: _run_program(_DETECT_PROGRAM, [flag, *arguments]) for flag in (False, True)}
            for _ in range(_REPEAT_COUNT)
        ]
        rows += [
            {"model": model, "configure_process": flag}
            | {key: median(run[flag][key] for run in runs) for key in ("wall", "CPU")}
            for flag in (False, True)
        ]
    return rows


def benchmark_startup(workload: Workload) -> Rows:
    """Seconds for `Detector.load`, without imports and downloads, before and after the backbone is compiled. Linux."""
    from huggingface_hub.constants import HF_HOME

    environment = {"XDG_CACHE_HOME": str(workload.temporary_directory / "cache"), "HF_HOME": HF_HOME}
    return [
        {"cache": state} | _run_program(_LOAD_PROGRAM, [workload.models[0]], **environment)
        for state in ("empty", "filled")
    ]


def _run_program(program: str, arguments: list[object], **environment: str) -> dict[str, float]:
    output = subprocess.check_output(
        [sys.executable, "-c", program, *map(str, arguments)], env=os.environ | environment
    )
    return dict(zip(("wall", "CPU"), map(float, output.split()), strict=True))
