"""The config keys for version 1 classes, and of version 1 model directories, whose config.yaml lists all of them."""

from detectron2.config import CfgNode


def add_legacy_config(cfg: CfgNode) -> None:
    once = cfg.MODEL.ONCE
    once.FALLBACK_MODEL = ""  # The zoo model that detects classes without stored examples; see `legacy.fallback`.
    once.RIDGE.FAMILIAR_CLASSES = 0  # How many of the base classes the weights keep as negatives for enrolled classes.
    once.RIDGE.FAMILIAR_WEIGHT = 0.02  # Of each that is used, against 1 for the whole background.

    head = once.GUIDED_HEAD = CfgNode()
    head.PROJECTION_DIM = 32  # How many channels of the features themselves the head sees.
    head.PROJECTION_DROPOUT = 0.25
    head.CONV_DIM = 64
    head.DILATIONS = [1, 2, 4, 8, 1, 2, 4, 1]  # One residual 3x3 convolution each.
    head.SIZE_HINT_SHARE = 0.8  # The probability that a class has a size prior in training.
    head.TEST_GAINS = [1.0, 1.0, 1.0]  # Multiply the filters' responses as the networks see them, except in training.
    head.SCORE_FILTER = 1  # The index of the filter that scores a refined box.
    head.LOOKALIKE_SCORE = 0.48  # The score cap for low-similarity boxes: just under SCORE_THRESH, or 1 for none.
    head.PROPOSAL_THRESH = 0.025  # The minimum product of a cell's score and similarity for its box to be refined.
    head.NMS_THRESH = 0.5
    head.DETECTIONS_PER_CLASS = 100

    refiner = once.REFINER = CfgNode()
    refiner.CONV_DIM = 64
    refiner.FC_DIM = 128
    refiner.PASSES = 2  # Refinement iterations at test time.
    refiner.BOXES_PER_IMAGE = 24  # In training.

    # CachedEpisodes. A view is [height, width, minimum crop fraction of a side]; the first supplies the examples.
    cfg.INPUT.VIEWS = [[280, 364, 1.0]]
    cfg.DATALOADER.FEATURE_CACHE_DIR = ""  # Empty selects features/ in the cache directory.
    episodes = cfg.DATALOADER.EPISODES
    episodes.PRESENT_CLASSES = 2  # Target classes of an image, sampled from those in it.
    episodes.RANDOM_CLASSES = 1  # Target classes of an image, sampled from all.
    episodes.SAME_IMAGE_SHARE = 0.1  # The probability that the examples come from the query image.
