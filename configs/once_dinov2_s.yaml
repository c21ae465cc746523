# The default model. The schedule is for a GPU; the model card describes the shipped weights' shorter one.
_BASE_: Base-DINOv2.yaml
MODEL:
  ONCE:
    EXEMPLAR_HEAD:
      INITIAL_WEIGHTS: output/once_guided_s/model_final.safetensors
DATASETS:
  TRAIN: ("once_coco_train",)
  PRACTICE: ("once_domains_train", "once_specimens")
DATALOADER:
  EPISODES:
    DATASET_WEIGHTS: [["once_domains_train", 1.6], ["once_specimens", 0.7]]
SOLVER:
  IMS_PER_BATCH: 4
  MAX_ITER: 6000
OUTPUT_DIR: output/once_dinov2_s
