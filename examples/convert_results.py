"""Detect in a tensor, and convert the result for pandas and supervision."""

from torchvision.transforms.functional import to_tensor

from once_d2 import Detector
from once_d2.data.datasets.counting_scenes import BELT_CLASSES, Belt

detector = Detector.load()
for name in BELT_CLASSES:
    detector.enroll(name, Belt(seed=100).sample_examples(name, shots=3))

result = detector.detect_objects(to_tensor(Belt(seed=1).render_frame(0).image))
print(result.to_dataframe().groupby("class_name").score.describe())
print(result.to_supervision())
