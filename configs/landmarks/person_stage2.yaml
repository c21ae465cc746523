_BASE_: [../once_r18_base60.yaml, Base-Landmarks.yaml, Base-Person.yaml]
MODEL:
  WEIGHTS: output/landmarks/person_stage1/model_final.safetensors
SOLVER:
  IMS_PER_BATCH: 1
  MAX_ITER: 400
  EARLY_STOPPING:
    PERIOD: 100
    IMAGES: 100
    LANDMARKS: person_landmarks
OUTPUT_DIR: output/landmarks/person_stage2
