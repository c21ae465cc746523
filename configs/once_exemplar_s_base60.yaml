# The default model's recipe without any box of a VOC class. It has no shipped weights.
_BASE_: once_dinov2_s.yaml
MODEL:
  ONCE:
    EXEMPLAR_HEAD:
      INITIAL_WEIGHTS: output/once_dinov2_s_base60/model_final.safetensors
DATASETS:
  TRAIN: ("once_coco_train_base",)
  PRACTICE: ("once_domains_train_base", "once_specimens")
DATALOADER:
  EPISODES:
    DATASET_WEIGHTS: [["once_domains_train_base", 1.0], ["once_specimens", 0.4]]
OUTPUT_DIR: output/once_exemplar_s_base60
