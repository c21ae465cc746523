_BASE_: [../once_stage1.yaml, Base-Shapes.yaml]
MODEL:
  ONCE:
    LEARNED:
      HELD_OUT: [red star, green disc, blue square]
SOLVER:
  OPTIMIZER: muon
  IMS_PER_BATCH: 16
  BASE_LR: 0.01
  MAX_ITER: 800
  EARLY_STOPPING:
    PERIOD: 200
    IMAGES: 100
OUTPUT_DIR: output/quick/once_stage1
