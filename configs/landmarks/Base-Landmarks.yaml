# Laid over a stage's config: each landmark is a class, sought in a square crop of its instance.
MODEL:
  ONCE:
    LEARNED:
      HELD_OUT: []
    GENERATOR:
      CROP_SIZE: 64
INPUT:
  RANDOM_FLIP: none  # A mirror would turn one class into another.
  CELLS_TEST: (64, 64)
  AUGMENT:
    SIZE: 256
    SCALES: (1.0, 1.25)
    OBJECT_SHARES: (0.13, 0.18)
DATASETS:
  TRAIN: ("once_deepfashion2_train_base_points",)
  TEST: ()
  SUPPORT: ""
DATALOADER:
  EPISODES:
    CLASSES: 5
    SHOTS: [1, 5, 10]
