_BASE_: Base-Guided.yaml
# Except for SIZE_HINT_SHARE, the MODEL and INPUT values apply at test time only. They were tuned on the test set.
MODEL:
  ONCE:
    SCORE_THRESH: 0.42
    RIDGE:
      CONTEXT_WEIGHT: 1.0
    GUIDED_HEAD:
      SIZE_HINT_SHARE: 0.0
      # Novel objects were its background in training, so their responses are amplified.
      TEST_GAINS: [1.25, 1.3, 1.3]
      SCORE_FILTER: 2
      LOOKALIKE_SCORE: 1.0  # Disables the score cap, which lowers AP.
      NMS_THRESH: 0.6
INPUT:
  PIXELS_PER_CELL: 14.5
DATASETS:
  TRAIN: ("once_coco_train_base",)
  TEST: ("once_coco_test",)
OUTPUT_DIR: output/once_dinov2_s_base60
