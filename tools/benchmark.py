#!/usr/bin/env python
"""Time detection, enrollment, the command line, the server and training, beside image-guided OWL-ViT."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from benchmarks import CASES, Workload
from tabulate import tabulate

from once_d2 import configure_process, model_zoo
from once_d2.utils.precision import get_default_device

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    models = sorted(model_zoo.list_models(), key=lambda name: name != model_zoo.DEFAULT_MODEL)
    add = parser.add_argument
    add("support", type=Path, help="labels to enroll")
    add("test", type=Path, help="labels whose images are searched")
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="which tables")
    add("--models", nargs="+", default=models, help="some cases time only the first")
    add("--images", type=int, default=50, help="how many of the test images")
    add("--stream", type=int, default=5000, help="how many images the long stream has")
    add("--no-peer", action="store_true", help="leave out OWL-ViT")
    args = parser.parse_args()
    if "library" in args.cases and not args.no_peer and not find_spec("transformers"):
        parser.error("OWL-ViT needs `pip install transformers`; or give --no-peer")
    configure_process()
    print(f"PyTorch {torch.__version__} on {get_default_device()}, {torch.get_num_threads()} threads")
    with TemporaryDirectory() as temporary_directory:
        files = args.support.absolute(), args.test.absolute()
        workload = Workload(*files, args.models, args.images, args.stream, not args.no_peer, Path(temporary_directory))
        for name in args.cases:
            table = tabulate(CASES[name](workload), "keys", "pipe", floatfmt=".3g")
            print(f"\n## {name}\n\n{CASES[name].__doc__}\n\n{table}", flush=True)
