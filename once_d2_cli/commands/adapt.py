"""`once adapt`"""

import argparse

from once_d2.adaptation import adapt
from once_d2.utils.files import check_directory_is_new, check_output_directory

from . import common


def run(args: argparse.Namespace) -> None:
    check_directory_is_new(args.output)
    check_output_directory(args.output)
    common.check_positive("--steps", args.steps)
    common.check_sampling_options(args)
    dataset = common.read_split(args.labels, args.image_root, args.split).sample(args.shots, args.seed)
    adapt(args.model, dataset, args.output, steps=args.steps, seed=args.seed, device=args.device)
    print(f"Saved to {args.output}. Give it as --model to the other commands.")
