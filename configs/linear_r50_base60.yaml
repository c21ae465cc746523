_BASE_: Base-Linear.yaml
DATASETS:
  TRAIN: ("once_coco_train_base",)
  TEST: ("once_coco_test",)
OUTPUT_DIR: output/linear_r50_base60
