# The guided head's second phase, on the larger backbone.
_BASE_: once_guided_s.yaml
MODEL:
  WEIGHTS: output/once_dinov2_b_phase1/model_final.safetensors
  DINOV2:
    NAME: vit_base_patch14_reg4_dinov2.lvd142m
OUTPUT_DIR: output/once_dinov2_b
