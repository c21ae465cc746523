# The network of the ONCE paper. What the paper leaves unsaid follows CenterNet.
VERSION: 2
SEED: 0
VIS_PERIOD: 500
MODEL:
  META_ARCHITECTURE: ONCE
  BACKBONE:
    NAME: ResNetDeconv
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  ONCE:
    HEAD: LinearHead
    CODE_FEATURE: deconv
    SCORE_THRESH: 0.3
INPUT:
  FORMAT: RGB
  # An image's own size, from 256 x 256 up to 640 x 640.
  PIXELS_PER_CELL: 32.0
  CELLS_TEST: (64, 400)
  # For detectron2's own predictor and trainer.
  MIN_SIZE_TRAIN: (384,)
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 480
  MAX_SIZE_TEST: 640
SOLVER:
  OPTIMIZER: adam
  WEIGHT_DECAY: 0.0
  WARMUP_ITERS: 0
