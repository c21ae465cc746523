_BASE_: [../once_stage1.yaml, Base-Landmarks.yaml]
SOLVER:
  EARLY_STOPPING:
    PERIOD: 0  # Stage I cannot enrol the validation landmarks.
OUTPUT_DIR: output/landmarks/deepfashion2_stage1
