# Stage I: the extractor and the base classes' codes, on COCO 2017.
_BASE_: Base-ResNetDeconv.yaml
MODEL:
  ONCE:
    CODE_SOURCE: learned
    LEARNED:
      # One of each of six kinds.
      HELD_OUT: [truck, zebra, suitcase, bowl, bed, laptop]
DATASETS:
  TRAIN: ("once_coco2017_train_base",)
  TEST: ("once_coco2017_test_base",)
DATALOADER:
  LOADER: Images
SOLVER:
  # CenterNet's schedule for a deep ResNet: 140 epochs, with steps at 90 and 120. An epoch is about 1,000 batches.
  IMS_PER_BATCH: 96
  IMS_PER_PASS: 12
  BASE_LR: 0.000375
  STEPS: (90000, 120000)
  MAX_ITER: 140000
  EARLY_STOPPING:
    PERIOD: 5000
OUTPUT_DIR: output/once_stage1
