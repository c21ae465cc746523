"""Count 300 touching seeds from 10 boxes, and save the annotated image as output/count_objects.jpg."""

from pathlib import Path

from once_d2 import Detector
from once_d2.data.datasets.counting_scenes import generate_pile

support = generate_pile("seed", 50, seed=1)
detector = Detector.load()
detector.enroll("seed", [(support.image, list(support.compute_boxes().values())[::5])])

result = detector.detect_objects(generate_pile("seed", 300, seed=2).image)
print(result.count_by_class())
Path("output").mkdir(exist_ok=True)
result.draw().save("output/count_objects.jpg")
