"""The plugin's config keys, and the one way a config file is read."""

import os
from collections.abc import Sequence

import yaml
from detectron2.config import CfgNode, get_cfg

from .errors import ModelError
from .legacy.config import add_legacy_config
from .utils.precision import get_default_device


def add_once_config(cfg: CfgNode) -> None:
    """Add once_d2's keys to a detectron2 config. A cell is one position of the backbone's feature map."""
    once = cfg.MODEL.ONCE = CfgNode()
    once.HEAD = "ExemplarHead"  # From ONCE_HEAD_REGISTRY.
    once.CODE_SOURCE = "ridge"  # From CODE_SOURCE_REGISTRY: used in training, and by default in enrollment.
    once.CODE_FEATURE = "block11"  # The backbone output that codes are made from and applied to.
    once.PRECISION = "auto"  # The backbone's: "auto", "bf16" or "fp32". All that follows it is fp32 or better.
    once.RUNTIME = "auto"  # DINOv2's: "auto" is OpenVINO on a CPU, if it is installed; or "pytorch".
    once.SCORE_THRESH = 0.5  # What `Detector.detect(threshold=None)` means.
    once.MAX_STORED_EXAMPLES = 64  # Of each kind, in a class. Older ones are summarized, and cannot be removed.
    once.BOX_STYLE = False  # Correct boxes by the consistent differences between a class's examples and the head's.
    once.ZOOM_BELOW = 0.0  # In cells. A class whose examples are smaller in the whole image is processed in tiles.
    tiling = once.TILING = CfgNode()
    tiling.OBJECT_CELLS = 2.5  # The size that tiles enlarge such objects to, within the limits below.
    tiling.MIN_PIXELS_PER_CELL = 4.0  # The finest scale, except for an image that then has fewer than BUDGET_CELLS.
    tiling.BUDGET_CELLS = 2600
    tiling.FEW_SHOT_PIXELS_PER_CELL = 16.0  # Over the number of examples: a further limit on the finest scale.
    tiling.MAX_CELLS = 200_000  # In all of an image's tiles, before overlap. It bounds the time for any image.
    once.FREEZE_EXTRACTOR = False  # Train the code source alone, as in Stage II.
    once.EXTRA = CfgNode(new_allowed=True)  # Any keys, for parts that are registered from outside.
    _add_default_model_keys(cfg)
    _add_paper_model_keys(cfg)
    _add_article_model_keys(cfg)
    _add_data_keys(cfg)
    add_legacy_config(cfg)

    cfg.SOLVER.OPTIMIZER = "muon"  # Or "adam". Muon converges faster in a short run.
    cfg.SOLVER.CLIP_GRADIENTS.FULL_MODEL = False  # With CLIP_TYPE "norm": one norm over all parameters, not one each.
    cfg.SOLVER.IMS_PER_PASS = 0  # Accumulate gradients over passes of this many images or tasks a process; 0 is all.
    stopping = cfg.SOLVER.EARLY_STOPPING = CfgNode()  # On the AP of MODEL.ONCE.LEARNED.HELD_OUT.
    stopping.PERIOD = 0  # Steps between checks; 0 turns it off.
    stopping.PATIENCE = 3  # Evaluations without improvement before it stops.
    stopping.IMAGES = 1000  # Training images that are held out for validation.
    stopping.LANDMARKS = ""  # If a landmark task is named, measure on its validation points and images instead.


def _add_default_model_keys(cfg: CfgNode) -> None:
    once = cfg.MODEL.ONCE
    cfg.MODEL.DINOV2 = CfgNode()
    cfg.MODEL.DINOV2.NAME = "vit_small_patch14_reg4_dinov2.lvd142m"  # A timm model.
    cfg.MODEL.DINOV2.OUT_FEATURES = ["block5", "block8", "block11"]  # Counted from 0.

    ridge = once.RIDGE = CfgNode()
    ridge.PENALTIES = [3.0, 0.3]  # λ, in units of the background's mean variance; one filter each.
    ridge.CONTEXT_WEIGHT = 0.5  # The maximum fraction of the background that comes from the examples' images.

    head = once.EXEMPLAR_HEAD = CfgNode()
    head.INITIAL_WEIGHTS = ""  # Without MODEL.WEIGHTS, training starts from this file's head, where shapes fit.
    head.DROPOUT = 0.25  # Of the projection of the backbone's features.
    head.ROIS_PER_PAIR = 30  # In training, for each (image, class) pair.
    head.PRESENCE_THRESH = 0.05  # A class with a lower probability of being in a view is not searched for there.
    head.TILE_PRESENCE_THRESH = 0.2  # The same for the tiles of a class that is visible in the whole image.
    head.TILE_CENTER_THRESH = 0.1  # A tile of such a class also needs this center score in the whole image.
    head.PROPOSAL_THRESH = 0.08  # The minimum score of a cell that proposes a box.
    head.REFINED_THRESH = 0.03  # The minimum predicted IoU of a refined proposal.
    head.PROPOSAL_NMS_THRESH = 0.5
    head.REFINED_NMS_THRESH = 0.7
    head.SCORE_BOUND = 4.0  # A score is at most this times each earlier stage's, so a threshold can skip work exactly.
    head.QUALITY_WEIGHT = 0.5  # Score = P(IoU ≥ 0.5) x (1 - this + this x the expected 2 (IoU - 0.5)).
    head.JOINT_NEGATIVES = 32  # In joint scoring, the nearest examples of other classes that a class is compared with.
    head.NMS_THRESH = 0.5
    head.DETECTIONS_PER_CLASS = 100  # At the threshold 0. Detections that reach SCORE_THRESH are never dropped.


def _add_paper_model_keys(cfg: CfgNode) -> None:
    backbone = cfg.MODEL.RESNET_DECONV = CfgNode()
    backbone.NAME = "resnet50.a1_in1k"  # A timm ResNet, such as resnet18.a1_in1k or resnet101.a1_in1k.
    backbone.DECONV_DIMS = [256, 256]  # The outputs of the first two transposed convolutions.
    backbone.FREEZE_ENCODER = False  # Keep ImageNet's weights, in the extractor and in the generator.
    # The paper has none of the rest. They make up for a frozen encoder and little data.
    backbone.DROPOUT = 0.0  # Of the encoder's channels.
    backbone.CONTEXT_CONVS = 0  # Residual 3x3 convolutions after the encoder.
    backbone.CONTEXT_DIM = 128
    backbone.SEMANTIC_DIM = 0  # How many of the output's channels are a fixed projection of the encoder's.

    head = cfg.MODEL.ONCE.LINEAR_HEAD = CfgNode()
    head.CHANNELS = 256  # c: of the feature map, and so of each filter.
    head.HEATMAP_LOSS = "focal"  # CenterNet's; or "l1", as the paper states.
    head.GAUSSIAN_SPREAD = 1.0  # Multiplies CenterNet's radius.
    head.SIZE_WEIGHT = 0.1
    head.SCORE_FLOOR = 0.02  # Any lower, and the peaks of all COCO's classes and images take gigabytes.
    head.NMS_THRESH = 1.0  # Within a class. The paper has none: peaks alone.
    head.DETECTIONS_PER_CLASS = 100  # At the threshold 0. Detections that reach SCORE_THRESH are never dropped.

    learned = cfg.MODEL.ONCE.LEARNED = CfgNode()  # The base classes' codes as parameters, as in Stage I.
    learned.ENABLED = False  # Implied if CODE_SOURCE is "learned". If not, that source serves only new classes.
    learned.CLASSES = []  # By default those of DATASETS.TRAIN. A run's config.yaml records them.
    learned.HELD_OUT = []  # Base classes that get codes but do not shape the features.
    learned.CONCEPT_WEIGHT = 0.0  # Of the loss on image-level labels: the classes present, and CONCEPTS.
    learned.CONCEPTS = []  # By default those of DATASETS.TRAIN. A run's config.yaml records them.

    generator = cfg.MODEL.ONCE.GENERATOR = CfgNode()
    generator.CROP_SIZE = 224  # Each example's box is stretched to a square of this side.
    generator.SEMANTIC_GAIN = 15.0  # The initial weight of the examples' semantic channels in a new code.


def _add_article_model_keys(cfg: CfgNode) -> None:
    backbone = cfg.MODEL.LEVELS_NECK = CfgNode()
    backbone.NAME = "resnet50.a1_in1k"  # A timm model with maps at strides 4, 8 and 16, such as a MobileNet.
    backbone.FREEZE_TRUNK = True
    backbone.DROPOUT = 0.3  # Of the backbone's channels.
    backbone.NECK_DIM = 256
    backbone.DILATIONS = [1, 2, 4, 2, 1]  # One depthwise and one pointwise convolution each.
    backbone.CLASS_DIM = 256
    backbone.SEMANTIC_DIM = 128  # How many of those are a fixed projection of the backbone's. The article has none.
    backbone.BOX_DIM = 64

    head = cfg.MODEL.ONCE.GRID_HEAD = CfgNode()
    head.POSITIVE_WEIGHT = 5.0  # In pre-training's cross-entropy.
    head.SCORE_FLOOR = 0.01
    head.NMS_THRESH = 0.5
    head.DETECTIONS_PER_CLASS = 100  # At the threshold 0. Detections that reach SCORE_THRESH are never dropped.

    fit = cfg.MODEL.ONCE.LINEAR_FIT = CfgNode()  # Ridge and SGD on either linear head; docs/linear.md has the symbols.
    fit.NEGATIVE_WEIGHT = 100.0  # α
    fit.CONTEXT_SHARE = 0.3  # s: the fraction of the negatives that comes from the user's images.
    fit.CLASS_PENALTY = 0.3  # λ, in units of the background's mean variance.
    fit.BOX_PENALTY = 1.0  # The same for the box regressors.
    fit.PRIOR = True  # Shrink toward the nearest base class, rather than toward the initial code.
    fit.FIT_BOXES = True  # If not, keep the prior's box regressors.


def _add_data_keys(cfg: CfgNode) -> None:
    # At test time an image is resized, keeping its shape, to one cell of the backbone's coarsest map for every
    # PIXELS_PER_CELL pixels of a side, but to no fewer or more such cells in all than CELLS_TEST allows.
    cfg.INPUT.PIXELS_PER_CELL = 16.0
    cfg.INPUT.CELLS_TEST = (768, 1728)
    cfg.INPUT.ENROLMENT_VIEWS = 1  # Up to 6: an example's image itself, then mirrored, zoomed and brightened copies.
    cfg.DATASETS.SUPPORT = ""  # A dataset whose classes are enrolled as novel ones for DATASETS.TEST.
    cfg.DATASETS.ALLOW_OVERLAP = False  # Whether TEST may share images with TRAIN or SUPPORT.
    cfg.DATASETS.ALLOW_MODEL_LABELS = False  # The models that made them have seen classes that may be meant as novel.
    cfg.DATASETS.PRACTICE = ()  # Episodes are also drawn from these. Their classes do not become base classes.
    cfg.DATALOADER.LOADER = "DomainEpisodes"  # From LOADER_REGISTRY; or Images, Episodes and CachedEpisodes.
    episodes = cfg.DATALOADER.EPISODES = CfgNode()  # With these, SOLVER.IMS_PER_BATCH counts tasks or view groups.
    episodes.SHOTS = [1, 2, 3, 5, 10, 10]  # K is drawn from this list.

    # DomainEpisodes.
    episodes.DATASET_WEIGHTS = []  # [name, weight] pairs: how often a dataset is drawn. Any other weighs 1.
    episodes.VIEWS_PER_GROUP = 16  # Each view is searched with examples from the others.
    episodes.CLASSES_PER_VIEW = 2  # Searched for in each.
    episodes.MAX_EXAMPLES = 30  # Of a class, positives and negatives together.
    episodes.VIEW_CELLS = 32  # The side of a view.
    episodes.IMAGE_CACHE_GB = 4.0  # Images are decoded once and kept in memory, up to this much.

    # Images and Episodes.
    episodes.CLASSES = 3  # In a task.
    episodes.QUERIES_PER_CLASS = 1
    cfg.DATALOADER.BALANCED = False  # Images only: draw every class and image-level concept equally often.
    cfg.DATALOADER.MIN_OBJECT_SHARE = 0.0  # Of an image's side. Smaller objects select no image or example.
    augment = cfg.INPUT.AUGMENT = CfgNode()  # The defaults are CenterNet's.
    augment.SIZE = 512
    augment.SCALES = (0.6, 1.3)  # A crop's side, relative to the image's longer one.
    augment.OBJECT_SHARES = ()  # If (min, max): crop around an object, so that it spans such a fraction of the side.
    augment.COLOUR = 0.4


def load_config(path: str | os.PathLike, overrides: Sequence[object] = ()) -> CfgNode:
    """Read a config file without running code from it, then apply KEY, VALUE `overrides`.

    The device is the best one here, not the one that a training run recorded, unless overridden.
    """
    cfg = get_cfg()
    add_once_config(cfg)
    try:
        cfg.merge_from_file(os.fspath(path), allow_unsafe=False)
        cfg.merge_from_list(["MODEL.DEVICE", get_default_device(), *overrides])
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        raise ModelError(f"Cannot use the config {path}: {error}") from error
    return cfg
