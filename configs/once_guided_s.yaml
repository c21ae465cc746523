# The second phase: a short run that mixes in generated domains, and teaches the head to use sizes.
_BASE_: once_guided_s_phase1.yaml
MODEL:
  WEIGHTS: output/once_guided_s_phase1/model_final.safetensors
  ONCE:
    GUIDED_HEAD:
      SIZE_HINT_SHARE: 0.8
INPUT:
  VIEWS: [[280, 364, 1.0]]
DATASETS:
  PRACTICE: ("once_specimens",)
SOLVER:
  BASE_LR: 0.001
  WARMUP_ITERS: 20
  MAX_ITER: 1500
OUTPUT_DIR: output/once_guided_s
