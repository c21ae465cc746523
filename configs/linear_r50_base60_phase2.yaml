# The second phase: everything is trained, more slowly, at 480 pixels.
_BASE_: linear_r50_base60.yaml
MODEL:
  WEIGHTS: output/linear_r50_base60/model_final.safetensors
  LEVELS_NECK:
    FREEZE_TRUNK: false
INPUT:
  PIXELS_PER_CELL: 20.0
  CELLS_TEST: (480, 900)
  AUGMENT:
    SIZE: 480
  MIN_SIZE_TRAIN: (480,)
  MAX_SIZE_TRAIN: 640
  MIN_SIZE_TEST: 336
SOLVER:
  OPTIMIZER: adam
  BASE_LR: 0.00002
  IMS_PER_PASS: 4
OUTPUT_DIR: output/linear_r50_base60_phase2
