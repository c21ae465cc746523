#!/usr/bin/env python
"""Train or evaluate a once_d2 model. Takes detectron2's usual arguments, and labels by path."""

import argparse
import logging
import os
import sys
from importlib import import_module

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.engine import default_argument_parser
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.env import seed_all_rng
from detectron2.utils.logger import setup_logger

from once_d2 import Detector, baselines, configure_process  # noqa: F401
from once_d2.checkpoint import FINAL_WEIGHTS
from once_d2.config import load_config
from once_d2.data import Dataset, register_labels
from once_d2.data.catalog import get_concepts, read_available_datasets
from once_d2.data.checks import check_disjoint
from once_d2.engine.launch import launch
from once_d2.engine.output_directory import check_output_directory, check_resumed_config, save_config
from once_d2.engine.trainer import OnceTrainer
from once_d2.errors import LabelError, LimitError, ModelError
from once_d2.modeling.code_generators.learned import learns_codes
from once_d2.utils.metadata import get_class_names


def setup(args: argparse.Namespace) -> CfgNode:
    for module in args.modules:
        import_module(module)
    cfg = load_config(args.config_file, args.opts or [])
    if args.train_labels:
        cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (_register_dataset(args.train_labels, "train", args),), ()
        if "DATASETS.PRACTICE" not in (args.opts or []):
            cfg.DATASETS.PRACTICE = ()
    if args.test_labels:
        cfg.DATASETS.TEST = (_register_dataset(args.test_labels, "val", args),)
    if args.train_labels or args.test_labels:
        cfg.DATASETS.SUPPORT = ""  # The config's own belongs with the config's own datasets.
    if args.support_labels:
        cfg.DATASETS.SUPPORT = _register_dataset(args.support_labels, "train", args)
    if args.allow_overlap:
        cfg.DATASETS.ALLOW_OVERLAP = True
    if learns_codes(cfg):  # Recorded, so that the run opens without its data.
        learned = cfg.MODEL.ONCE.LEARNED
        learned.CLASSES = learned.CLASSES or get_class_names(cfg.DATASETS.TRAIN)
        if learned.CONCEPT_WEIGHT and not learned.CONCEPTS and not args.eval_only:
            learned.CONCEPTS = get_concepts(cfg.DATASETS.TRAIN)
    if args.eval_only:
        # The MODEL.WEIGHTS in a second stage's or phase's config are only what its training starts from.
        final = os.path.join(cfg.OUTPUT_DIR, FINAL_WEIGHTS)
        starting_point = cfg.MODEL.ONCE.FREEZE_EXTRACTOR or os.path.exists(final)
        if (starting_point and "MODEL.WEIGHTS" not in (args.opts or [])) or not cfg.MODEL.WEIGHTS:
            cfg.MODEL.WEIGHTS = final
        # Keeps the run's own config.yaml, which its weights need, from being overwritten.
        cfg.OUTPUT_DIR = os.path.join(cfg.OUTPUT_DIR, "eval")
    cfg.freeze()
    if args.resume and not args.eval_only:
        check_resumed_config(cfg)
    _set_up_process(cfg, args)
    return cfg


def _set_up_process(cfg: CfgNode, args: argparse.Namespace) -> None:
    """detectron2's `default_setup`, without its writing of config.yaml before the run is known to start."""
    configure_process()
    rank = comm.get_rank()
    for name in ("fvcore", "detectron2", "once_d2"):
        setup_logger(cfg.OUTPUT_DIR, rank, name=name)
    logging.getLogger("detectron2").info(
        "Environment:\n%s\nArguments: %s\nConfig:\n%s", collect_env_info(), args, cfg.dump()
    )
    seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + rank)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK and not args.eval_only


def _register_dataset(path: str, split: str, args: argparse.Namespace) -> str:
    """The dataset's name. One data.yaml may give both the training and the test images."""
    name = f"{path} ({split})" if split == "val" and path in (args.train_labels, args.support_labels) else path
    if name not in DatasetCatalog:
        register_labels(name, path, args.image_root, split)
    return name


def main(args: argparse.Namespace) -> None:
    cfg = setup(args)
    if args.eval_only:
        for part in () if cfg.DATASETS.ALLOW_OVERLAP else read_available_datasets(cfg.DATASETS.TRAIN, args.image_root):
            for name in cfg.DATASETS.TEST:
                check_disjoint(part, Dataset.from_catalog(name), "training")
        OnceTrainer.test(cfg, Detector(cfg, base_classes=True).model)
        if comm.is_main_process():
            save_config(cfg)
        return
    trainer = OnceTrainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    if comm.is_main_process():
        save_config(cfg)
    trainer.train()


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.add_argument("--train-labels", help="labels to train on, in place of the config's datasets")
    parser.add_argument("--test-labels", help="labels to evaluate on, in place of DATASETS.TEST")
    parser.add_argument("--support-labels", help="labels of novel classes to enroll for the evaluation")
    parser.add_argument("--allow-overlap", action="store_true", help="evaluate even on training or support images")
    parser.add_argument("--image-root", help="where their images are, if not beside them")
    parser.add_argument(
        "--import", dest="modules", action="append", default=[], metavar="MODULE", help="one that registers your parts"
    )
    args = parser.parse_args()
    try:
        config = load_config(args.config_file, args.opts or [])
        if not args.eval_only:
            check_output_directory(config.OUTPUT_DIR, resume=args.resume)
        device = config.MODEL.DEVICE
        launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,), device)
    except (LabelError, LimitError, ModelError, OSError) as error:
        sys.exit(f"train_net.py: {error}")
