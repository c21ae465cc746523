# The first phase, on photographs alone.
_BASE_: Base-Guided.yaml
MODEL:
  ONCE:
    RIDGE:
      FAMILIAR_CLASSES: 80
    GUIDED_HEAD:
      SIZE_HINT_SHARE: 0.0  # Left to the second phase, where most classes have a usual size.
DATASETS:
  TRAIN: ("once_coco_train",)
  ALLOW_MODEL_LABELS: true  # No class is held out.
  TEST: ("once_coco_test",)
OUTPUT_DIR: output/once_guided_s_phase1
