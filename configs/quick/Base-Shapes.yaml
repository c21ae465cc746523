# Laid over a stage's config: generated shapes, and the paper's network made narrow on a frozen ResNet-18.
VIS_PERIOD: 100
MODEL:
  RESNET_DECONV:
    NAME: resnet18.a1_in1k
    FREEZE_ENCODER: true
    DECONV_DIMS: [128, 64]
  ONCE:
    LINEAR_HEAD:
      CHANNELS: 64
    GENERATOR:
      CROP_SIZE: 64
INPUT:
  CELLS_TEST: (16, 16)
  AUGMENT:
    SIZE: 128
    SCALES: (0.9, 1.1)
    OBJECT_SHARES: (0.25, 0.4)
    COLOUR: 0.1
  MIN_SIZE_TRAIN: (128,)
  MIN_SIZE_TEST: 128
DATASETS:
  TRAIN: ("once_shapes_train_base",)
  TEST: ("once_shapes_test",)
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_PASS: 0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 20
