# Feature-Reweight's base training, from Stage I's weights, on Stage II's tasks.
_BASE_: [../once_stage2.yaml, Base-FeatureReweight.yaml]
OUTPUT_DIR: output/feature_reweight
