"""The cases of `tools/benchmark.py`. Each times the product from file to boxes, and returns the rows of a table."""

from .commands import benchmark_commands, benchmark_server, benchmark_training
from .library import benchmark_library
from .process import benchmark_process, benchmark_startup
from .scaling import benchmark_classes, benchmark_sizes, benchmark_stream
from .timing import Workload

CASES = {
    "library": benchmark_library,
    "classes": benchmark_classes,
    "sizes": benchmark_sizes,
    "stream": benchmark_stream,
    "commands": benchmark_commands,
    "server": benchmark_server,
    "training": benchmark_training,
    "process": benchmark_process,
    "startup": benchmark_startup,
}

__all__ = ["CASES", "Workload"]
