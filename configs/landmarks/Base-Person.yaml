# Laid over Base-R18.yaml and Base-Landmarks.yaml: ten of a person's points are the base classes.
INPUT:
  CELLS_TEST: (36, 36)
  AUGMENT:
    SIZE: 192
DATASETS:
  TRAIN: ("once_person_landmarks_train_base_points",)
DATALOADER:
  MIN_OBJECT_SHARE: 0.0
