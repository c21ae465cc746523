_BASE_: [../once_r18_base60.yaml, Base-MAML.yaml]
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0003
  MAX_ITER: 400
OUTPUT_DIR: output/maml_r18
