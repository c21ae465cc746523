# First-order MAML, from Stage I's weights, on Stage II's tasks.
_BASE_: [../once_stage2.yaml, Base-MAML.yaml]
SOLVER:
  IMS_PER_PASS: 1
OUTPUT_DIR: output/maml
