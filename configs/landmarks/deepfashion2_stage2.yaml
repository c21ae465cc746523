_BASE_: [../once_stage2.yaml, Base-Landmarks.yaml]
MODEL:
  WEIGHTS: output/landmarks/deepfashion2_stage1/model_final.safetensors
SOLVER:
  IMS_PER_BATCH: 1  # One task in each episode, as in the paper.
  IMS_PER_PASS: 0
  EARLY_STOPPING:
    PERIOD: 1000
    PATIENCE: 5
    LANDMARKS: deepfashion2
OUTPUT_DIR: output/landmarks/deepfashion2_stage2
