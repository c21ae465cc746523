# Stage II: the class code generator, on episodes of the base classes. The paper gives no schedule.
_BASE_: Base-ResNetDeconv.yaml
MODEL:
  WEIGHTS: output/once_stage1/model_final.safetensors
  ONCE:
    CODE_SOURCE: generator
    FREEZE_EXTRACTOR: true
DATASETS:
  TRAIN: ("once_coco2017_train_base",)
  TEST: ("once_coco2017_test",)
  SUPPORT: once_coco2017_10shot_seed0
DATALOADER:
  LOADER: Episodes
  EPISODES:
    CLASSES: 3
    SHOTS: [5]
SOLVER:
  IMS_PER_BATCH: 32
  IMS_PER_PASS: 4
  BASE_LR: 0.0001
  STEPS: (16000,)
  MAX_ITER: 20000
  CHECKPOINT_PERIOD: 2000
OUTPUT_DIR: output/once_stage2
