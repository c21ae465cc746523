#!/usr/bin/env python
"""Run one of the ONCE paper's protocols for one method, and report on all the methods in the output directory."""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path

from detectron2.data import DatasetCatalog
from detectron2.utils.logger import setup_logger

from once_d2 import configure_process, model_zoo, protocols
from once_d2.baselines import BASELINES, TuningOptions
from once_d2.data import register_task
from once_d2.data.catalog import get_split_name
from once_d2.utils.files import write_atomically


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add(
        "protocol",
        choices=["batch", "sequence", "joint", "landmarks"],
        help="Tables 2 and 3, Figure 4, Table 1, Table 4",
    )
    add("task", help="a registered task, such as coco2017 or voc2007, or the path of a task's directory")
    add("--model", default="once_r18_base60", help="a zoo name or a training run's directory")
    add("--method", default="enroll", choices=["enroll", *BASELINES], help="how new classes are learned")
    add("--source", help="the code source to enroll with, if not the model's default")
    add("--shots", type=parse_positive_int, nargs="+", help="if not given: 1 5 10 for batch and landmarks, else 10")
    add("--seeds", type=int, nargs="+", default=[0, 1], help="which support sets")
    add("--draws", type=parse_positive_int, default=100, help="how many support sets, in landmarks")
    add("--score-every", type=parse_positive_int, default=1, metavar="CLASSES", help="in sequence")
    add("--joint-steps", type=parse_positive_int, default=300, metavar="STEPS", help="in joint")
    add(
        "--tuning-steps",
        type=parse_positive_int,
        default=TuningOptions.steps,
        metavar="STEPS",
        help="of a baseline, in each update",
    )
    add("--tuning-rate", type=float, metavar="RATE", help="a baseline's learning rate, if not its default")
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers components",
    )
    add("--output", type=Path, help="if not given: output/protocols/TASK_PROTOCOL")
    args = parser.parse_args()
    if args.source and args.method != "enroll":
        parser.error("--source applies to --method enroll")
    return args


def build_learner(args: argparse.Namespace) -> protocols.Learner:
    cfg = model_zoo.get_trained_config(args.model)
    if args.method == "enroll":
        return protocols.Learner(cfg, args.source)
    return BASELINES[args.method](cfg, TuningOptions(args.tuning_steps, args.tuning_rate))


def run_box_protocol(args: argparse.Namespace, directory: Path, method: str) -> str:
    if get_split_name(args.task, "test") not in DatasetCatalog:
        if not Path(args.task).is_dir():
            raise ValueError(f"{args.task} is neither a registered task nor a directory; see datasets/README.md.")
        register_task(args.task, args.task)
    benchmark, learner = protocols.Benchmark(args.task, args.shots, args.seeds), build_learner(args)
    if args.protocol == "batch":
        runs = protocols.run_batch_protocol(learner, benchmark)
    elif args.protocol == "sequence":
        runs = protocols.run_sequential_protocol(learner, benchmark, args.score_every)
    else:
        runs = protocols.run_joint_protocol(learner, benchmark, args.joint_steps)
    return protocols.write_report(directory, method, runs, {"command": sys.argv[1:]})


def run_keypoint_protocol(args: argparse.Namespace, directory: Path, method: str) -> str:
    benchmark, learner = protocols.KeypointBenchmark(args.task), build_learner(args)
    results = {shots: list(benchmark.run(learner, shots, args.draws)) for shots in args.shots}
    write_atomically(directory / f"{method}.json", json.dumps({"command": sys.argv[1:], "by_shots": results}).encode())
    return protocols.format_keypoint_table(results)


def main(args: argparse.Namespace) -> None:
    for module in args.modules:
        import_module(module)
    args.shots = args.shots or ([1, 5, 10] if args.protocol in ("batch", "landmarks") else [10])
    directory = args.output or Path("output/protocols", f"{Path(args.task).resolve().name}_{args.protocol}")
    method = f"{args.source or args.method} ({Path(args.model).resolve().name})"
    print((run_keypoint_protocol if args.protocol == "landmarks" else run_box_protocol)(args, directory, method))
    print(f"Saved to {directory}")


if __name__ == "__main__":
    configure_process()
    setup_logger(name="once_d2")
    try:
        main(parse_arguments())
    except (ValueError, OSError) as error:
        sys.exit(f"run_protocol.py: {error}")
