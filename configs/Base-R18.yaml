# Laid over a stage's config: the paper's method at a size that two CPU cores can train.
MODEL:
  RESNET_DECONV:
    NAME: resnet18.a1_in1k
    FREEZE_ENCODER: true
    DROPOUT: 0.3
    CONTEXT_CONVS: 4
    DECONV_DIMS: [128, 64]
    SEMANTIC_DIM: 128
  ONCE:
    SCORE_THRESH: 0.2
    LINEAR_HEAD:
      GAUSSIAN_SPREAD: 1.5
      NMS_THRESH: 0.5  # So short a run leaves the heatmaps rough, with several peaks on an object.
      DETECTIONS_PER_CLASS: 20
    GENERATOR:
      CROP_SIZE: 128
INPUT:
  PIXELS_PER_CELL: 72.0
  CELLS_TEST: (36, 64)
  AUGMENT:
    SIZE: 192
    SCALES: (0.35, 1.1)
    OBJECT_SHARES: (0.25, 0.8)
    COLOUR: 0.2
  MIN_SIZE_TRAIN: (192,)
  MAX_SIZE_TRAIN: 256
  MIN_SIZE_TEST: 160
  MAX_SIZE_TEST: 256
DATASETS:
  TRAIN: ("once_coco_train_base",)
  TEST: ("once_coco_test",)
DATALOADER:
  NUM_WORKERS: 0
  MIN_OBJECT_SHARE: 0.11
SOLVER:
  IMS_PER_PASS: 0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 30
  CHECKPOINT_PERIOD: 500
