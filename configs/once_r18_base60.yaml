# Stage II, after once_r18_base60_stage1.yaml.
_BASE_: [once_stage2.yaml, Base-R18.yaml]
MODEL:
  WEIGHTS: output/once_r18_base60_stage1/model_final.safetensors
DATASETS:
  SUPPORT: once_coco_10shot_seed0
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.001
  MAX_ITER: 400
OUTPUT_DIR: output/once_r18_base60
