_BASE_: [../once_stage2.yaml, Base-Shapes.yaml]
MODEL:
  WEIGHTS: output/quick/once_stage1/model_final.safetensors
DATASETS:
  SUPPORT: once_shapes_10shot_seed0
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.003
  MAX_ITER: 500
OUTPUT_DIR: output/quick/once_stage2
