"""Shared detectors, and very short training runs."""

import logging
import runpy
import sys
import uuid
from functools import cache
from pathlib import Path
from unittest.mock import patch

from detectron2.engine import HookBase
from detectron2.utils.logger import setup_logger
from safetensors.torch import load_file

from once_d2 import Detector, model_zoo
from once_d2.config import load_config
from once_d2.data import register_labels
from once_d2.engine.trainer import OnceTrainer
from once_d2_cli.main import main

DEFAULT_MODEL = model_zoo.DEFAULT_MODEL
GUIDED_MODEL = "once_guided_s"
TOOLS = Path(__file__).parents[1] / "tools"

# The paper's network, as small as it goes, for the images of `scenes`.
TINY = {
    "MODEL.DEVICE": "cpu",
    "MODEL.ONCE.PRECISION": "fp32",
    "MODEL.RESNET_DECONV.DECONV_DIMS": "[8, 8]",
    "MODEL.ONCE.LINEAR_HEAD.CHANNELS": 16,
    "MODEL.ONCE.GENERATOR.CROP_SIZE": 32,
    "MODEL.ONCE.LEARNED.HELD_OUT": "[]",
    "INPUT.AUGMENT.SIZE": 64,
    "INPUT.CELLS_TEST": "(6, 6)",
    "DATASETS.TEST": "()",
    "DATALOADER.EPISODES.SHOTS": "[2]",
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 3,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.EARLY_STOPPING.PERIOD": 0,
}


# The heads on DINOv2, as small as they go, by config name.
SMALL_HEADS = {
    "Base-Guided": {
        "INPUT.VIEWS": "[[168, 224, 1.0], [168, 196, 0.6]]",
        "INPUT.CELLS_TEST": "(192, 192)",
        "MODEL.ONCE.GUIDED_HEAD.CONV_DIM": 16,
        "MODEL.ONCE.REFINER.CONV_DIM": 16,
        "SOLVER.IMS_PER_BATCH": 4,
    },
    "Base-DINOv2": {
        "INPUT.CELLS_TEST": "(108, 108)",
        "MODEL.ONCE.ZOOM_BELOW": 0.0,
        "MODEL.ONCE.EXEMPLAR_HEAD.ROIS_PER_PAIR": 3,
        "DATALOADER.EPISODES.VIEW_CELLS": 8,
        "DATALOADER.EPISODES.VIEWS_PER_GROUP": 2,
    },
}


@cache
def _load_shared_detector(model, base_classes):
    return Detector.load(model, base_classes=base_classes)


def load_detector(model=DEFAULT_MODEL, *, base_classes=False):
    """Return a new detector. Its network is shared with other tests, so hooks and patches on it must be undone."""
    return _load_shared_detector(model, base_classes).copy()


def run_once(*arguments):
    return main([str(argument) for argument in arguments])


def format_options(settings):
    return [str(text) for pair in settings.items() for text in pair]


def register_label_file(labels):
    name = f"test_{uuid.uuid4().hex}"
    register_labels(name, labels)
    return name


def make_tiny_settings(directory, stage_one=None, changes=()):
    weights = {"MODEL.WEIGHTS": stage_one / "model_final.safetensors"} if stage_one else {}
    return TINY | {"OUTPUT_DIR": directory} | weights | dict(changes)


def make_tiny_config(labels, directory, stage_one=None, changes=()):
    """Stage I, or Stage II after the run in the directory `stage_one`."""
    settings = {"DATASETS.TRAIN": (register_label_file(labels),)} | make_tiny_settings(directory, stage_one, changes)
    return load_config(model_zoo.get_config_file(f"quick/once_stage{2 if stage_one else 1}"), format_options(settings))


def make_head_options(name, directory, changes=()):
    """Return the options for 4 steps of a config in SMALL_HEADS, with the output in `directory`/run."""
    settings = {"MODEL.DEVICE": "cpu", "SOLVER.MAX_ITER": 4, "SOLVER.WARMUP_ITERS": 2, "OUTPUT_DIR": directory / "run"}
    settings["DATALOADER.FEATURE_CACHE_DIR"] = directory / "cache"
    return format_options(settings | SMALL_HEADS[name] | dict(changes))


def make_head_config(name, labels, directory, changes=()):
    changes = {"DATASETS.TRAIN": (register_label_file(labels),)} | dict(changes)
    return load_config(model_zoo.get_config_file(name), make_head_options(name, directory, changes))


class Interrupt(HookBase):
    """Raises KeyboardInterrupt before the step `iteration`."""

    def __init__(self, iteration):
        self.iteration = iteration

    def before_step(self):
        if self.trainer.iter == self.iteration:
            raise KeyboardInterrupt


def load_final_weights(directory):
    return {key: value.clone() for key, value in load_file(Path(directory, "model_final.safetensors")).items()}


def train(cfg, resume=False, hooks=()):
    trainer = OnceTrainer(cfg)
    trainer.register_hooks(hooks)
    trainer.resume_or_load(resume)
    trainer.train()
    Path(cfg.OUTPUT_DIR, "config.yaml").write_text(cfg.dump())
    return load_final_weights(cfg.OUTPUT_DIR)


def make_train_net_command(config, *arguments):
    return [sys.executable, TOOLS / "train_net.py", "--config-file", model_zoo.get_config_file(config), *arguments]


def run_train_net(config, *arguments):
    """Run tools/train_net.py in this process, and undo its changes to logging."""
    argv = [str(argument) for argument in make_train_net_command(config, *arguments)[1:]]
    loggers = [logging.getLogger(name) for name in ("fvcore", "detectron2", "once_d2")]
    states = [(logger.handlers[:], logger.propagate, logger.level) for logger in loggers]
    try:
        with patch.object(sys, "argv", argv):
            runpy.run_path(argv[0], run_name="__main__")
    finally:
        setup_logger.cache_clear()
        for logger, (handlers, propagate, level) in zip(loggers, states, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)
