# The linear few-shot system, in its first phase: a frozen trunk at 288 pixels. Name a dataset to train it.
VERSION: 2
SEED: 0
VIS_PERIOD: 500
MODEL:
  META_ARCHITECTURE: ONCE
  BACKBONE:
    NAME: LevelsNeck
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  ONCE:
    HEAD: GridHead
    CODE_FEATURE: cells
    SCORE_THRESH: 0.2
    LEARNED:
      ENABLED: true
      CONCEPT_WEIGHT: 0.1
INPUT:
  FORMAT: RGB
  # Half an image's size, but from about 220 up to 480 pixels square.
  PIXELS_PER_CELL: 32.0
  CELLS_TEST: (192, 900)
  ENROLMENT_VIEWS: 6
  AUGMENT:
    SIZE: 288
    SCALES: (0.45, 1.3)
    OBJECT_SHARES: (0.2, 0.7)
    COLOUR: 0.2
  # For detectron2's own predictor and trainer.
  MIN_SIZE_TRAIN: (288,)
  MAX_SIZE_TRAIN: 384
  MIN_SIZE_TEST: 208
  MAX_SIZE_TEST: 480
DATALOADER:
  LOADER: Images
  BALANCED: true
  MIN_OBJECT_SHARE: 0.11
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.003
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 30
  MAX_ITER: 1500
  CHECKPOINT_PERIOD: 250
