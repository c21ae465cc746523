"""Track parts on a generated conveyor belt, count them, and save the tracks as output/belt.mot.txt."""

from collections import Counter

from once_d2 import Detector
from once_d2.data.datasets.counting_scenes import BELT_CLASSES, Belt
from once_d2.tracking import Tracker, write_mot

detector = Detector.load()
for name in BELT_CLASSES:
    detector.enroll(name, Belt(seed=100).sample_examples(name, shots=5))

belt = Belt(seed=1, frame_count=30)
tracker = Tracker(detector, line=belt.line)
reports = [frame.to_report() for frame in tracker.track(belt.render_images(), frame_rate=belt.frame_rate)]
print("Counted:", tracker.get_counts())
print("On the belt:", dict(Counter(belt.object_classes)))
print("Forward and backward crossings:", tracker.get_crossings())
write_mot(reports, tracker.class_names, "output/belt.mot.txt")
