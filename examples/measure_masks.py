"""Outline seeds, print their areas, sizes and angles, and save the annotated image as output/measure_masks.jpg."""

from pathlib import Path

from once_d2 import Detector
from once_d2.data.datasets.counting_scenes import generate_pile

pile = generate_pile("seed", 20, seed=1, object_size=60)
detector = Detector.load()
detector.enroll("seed", [(pile.image, list(pile.compute_boxes().values())[::4])])

result = detector.detect_objects(pile.image, masks=True)
for area, (_, _, length, breadth, angle) in zip(result.mask_areas, result.pred_rotated_boxes, strict=True):
    print(f"{area} pixels, {length:.1f} x {breadth:.1f} at {angle:.0f} degrees")
Path("output").mkdir(exist_ok=True)
result.draw().save("output/measure_masks.jpg")
