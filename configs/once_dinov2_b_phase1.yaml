# A trunk of three times the cost. Its first phase has the generated scenes mixed in from the start.
_BASE_: once_guided_s_phase1.yaml
MODEL:
  DINOV2:
    NAME: vit_base_patch14_reg4_dinov2.lvd142m
INPUT:
  VIEWS: [[280, 364, 1.0]]
DATASETS:
  PRACTICE: ("once_specimens",)
SOLVER:
  MAX_ITER: 4500
OUTPUT_DIR: output/once_dinov2_b_phase1
