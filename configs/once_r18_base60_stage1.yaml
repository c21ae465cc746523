_BASE_: [once_stage1.yaml, Base-R18.yaml]
MODEL:
  ONCE:
    LEARNED:
      # With so little data the large, common classes are too precious to hold out.
      HELD_OUT: [zebra, suitcase, sandwich]
SOLVER:
  OPTIMIZER: muon
  IMS_PER_BATCH: 16
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.05
  MAX_ITER: 4000
  EARLY_STOPPING:
    PERIOD: 500
    IMAGES: 100
OUTPUT_DIR: output/once_r18_base60_stage1
