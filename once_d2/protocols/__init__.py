"""The ONCE paper's experiments, for any model and any method of learning new classes."""

from .experiments import Benchmark, Run, run_batch_protocol, run_joint_protocol, run_sequential_protocol
from .keypoints import KeypointBenchmark, format_keypoint_table
from .learner import Learner
from .report import write_report

__all__ = [
    "Benchmark",
    "KeypointBenchmark",
    "Learner",
    "Run",
    "run_batch_protocol",
    "run_joint_protocol",
    "format_keypoint_table",
    "run_sequential_protocol",
    "write_report",
]
