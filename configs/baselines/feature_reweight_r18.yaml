_BASE_: [../once_r18_base60.yaml, Base-FeatureReweight.yaml]
SOLVER:
  BASE_LR: 0.002
  MAX_ITER: 800
OUTPUT_DIR: output/feature_reweight_r18
