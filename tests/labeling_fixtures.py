"""Fixtures for the labeling tool. Enrollment is real. The search is fake, so tests do not depend on scores."""

import threading

import pytest
from PIL import Image

from once_d2.web import model_access
from once_d2.web.labeling.operations import AddBox

from .scenes import make_scene
from .serving import TIMEOUT_SECONDS, open_session

IMAGE_COUNT = 3
BOXES = [make_scene(seed)[1] for seed in range(IMAGE_COUNT)]  # By image index, then by class name.
STRONG_SCORE, WEAK_SCORE = 0.9, 0.8


class FakeSearch:
    """Detects the true boxes of each known class in N.png. `gate` blocks it while cleared."""

    def __init__(self):
        self.searched_names, self.extra_detections = [], {}
        self.gate = threading.Event()
        self.gate.set()

    def detect_objects(self, snapshot, path, threshold):
        self.searched_names.append(path.name)
        assert self.gate.wait(TIMEOUT_SECONDS)
        snapshot.predictor.mapper(path)  # Raises for an unreadable file.
        boxes = BOXES[int(path.stem)] if path.stem.isdigit() else {}
        detections = [
            make_detection([value + 1 for value in box], {name: score})
            for name in snapshot.class_names
            for box, score in zip(boxes.get(name, ()), (STRONG_SCORE, WEAK_SCORE), strict=False)
        ]
        return detections + self.extra_detections.get(path.name, [])


def make_detection(box, labels):
    name, score = next(iter(labels.items()))
    return {"class": name, "score": score, "box_xyxy": list(box), "labels": labels}


def add_boxes(session, class_name, image_index=0, boxes=None, **fields):
    """Add boxes as one edit, by default the true ones of `class_name`. Returns their ids."""
    operations = [
        AddBox(image=f"{image_index}.png", class_name=class_name, box=box, **fields)
        for box in boxes or BOXES[image_index][class_name]
    ]
    session.apply_edit(operations, "Draw")
    return [operation.id for operation in operations]


def list_annotations(session, image="0.png"):
    with session.store.begin_read() as transaction:
        return transaction.list_annotations(image)


@pytest.fixture
def image_directory(tmp_path):
    (directory := tmp_path / "photos").mkdir()
    for seed in range(IMAGE_COUNT):
        Image.fromarray(make_scene(seed)[0]).save(directory / f"{seed}.png")
    return directory


@pytest.fixture
def fake_search(monkeypatch):
    search = FakeSearch()
    monkeypatch.setattr(model_access, "detect_objects", search.detect_objects)
    yield search
    search.gate.set()


@pytest.fixture
def session(detector, image_directory):
    with open_session(detector, image_directory) as session:
        yield session
