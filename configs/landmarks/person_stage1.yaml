_BASE_: [../once_r18_base60_stage1.yaml, Base-Landmarks.yaml, Base-Person.yaml]
SOLVER:
  MAX_ITER: 800
  EARLY_STOPPING:
    PERIOD: 0
OUTPUT_DIR: output/landmarks/person_stage1
