"""The annotation pipeline. Only the last test needs the `annotate` extra."""

import json
import subprocess
import sys

import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from once_d2 import model_zoo
from once_d2.annotation.concepts import ConceptClassifier, get_rejection_reason
from once_d2.annotation.detectors import Labeler
from once_d2.annotation.fusion import fuse_detections
from once_d2.annotation.pipeline import Annotator
from once_d2.annotation.quality import format_quality_table
from once_d2.annotation.vocabulary import Vocabulary
from once_d2.data import read_labels
from once_d2.engine.trainer import OnceTrainer
from once_d2.errors import LabelError

from .photos import load_photo
from .runs import TOOLS, register_label_file
from .scenes import write_coco
from .test_objects import make_random_detections

CAT_BOX = [0, 0, 451, 300]


def make_predictions(*rows):
    boxes, scores, classes = (torch.tensor([row[column] for row in rows]) for column in range(3))
    return Instances((100, 100), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes.long())


def test_vocabulary_alias_maps_to_class():
    coco = Vocabulary.from_coco()
    labels = [("Potted_Plant",), ("sofa",), ("kite",), ("kite", 21), ("beagle", 162), ("hotdog", 934)]
    assert [coco.class_names[coco.find_class(*a)] for a in labels] == [
        "potted plant",
        "couch",
        "kite",
        "bird",
        "dog",
        "hot dog",
    ]
    assert Vocabulary({"canap\u00e9": []}).find_class("CANAPE\u0301") == 0
    assert coco.find_class("N/A") == coco.find_class("volcano", 980) == -1


@pytest.mark.parametrize("content", ["", "{}", '["cat"]', '{"cat": "tabby"}', '{" ": []}', '{"a": ["x"], "b": ["X"]}'])
def test_vocabulary_invalid_file_error_names_file(tmp_path, content):
    (tmp_path / "words.json").write_text(content)
    with pytest.raises(LabelError, match="words.json"):
        Vocabulary.from_file(tmp_path / "words.json")


def test_fuse_detections_averages_scores_over_detectors_that_support_class():
    first = make_predictions(
        ([0, 0, 40, 40], 0.9, 0), ([1, 1, 40, 40], 0.8, 0), ([60, 60, 90, 90], 0.8, 0), ([0, 0, 40, 40], 0.7, 1)
    )
    merged = fuse_detections(
        [first, make_predictions(([4, 0, 44, 40], 0.3, 0))], torch.tensor([[True, True], [True, False]])
    )
    assert merged.pred_classes.tolist() == [1, 0, 0]
    assert merged.scores.tolist() == pytest.approx([0.7, 0.6, 0.4])
    assert merged.pred_boxes.tensor[1].tolist() == pytest.approx([1, 0, 41, 40])


@given(st.integers(0, 1000), st.integers(0, 12), st.integers(0, 12))
def test_fuse_detections_reversed_detectors_give_same_result(seed, first_count, second_count):
    predictions = [make_random_detections(seed, first_count), make_random_detections(seed + 1, second_count)]
    forward, backward = (
        fuse_detections(each, torch.ones(2, 4, dtype=torch.bool)) for each in (predictions, predictions[::-1])
    )
    torch.testing.assert_close(forward.scores, backward.scores)
    torch.testing.assert_close(forward.pred_boxes.tensor, backward.pred_boxes.tensor)


@pytest.mark.parametrize(
    ("rows", "probabilities", "reason"),
    [
        ([], [0.9, 0.0], "no box"),
        ([([0, 0, 9, 9], 1.0, 0), ([0, 0, 99, 99], 1.0, 1)], [0.9, 0.0], None),
        ([([0, 0, 99, 99], 1.0, 1)], [0.1, 0.0], "covers the image"),
        ([([0, 0, 99, 99], 1.0, 1)], [0.1, float("nan")], None),
        ([([0, 0, 9, 9], 1.0, 1)], [0.1, 0.0], None),
    ],
)
def test_rejection_reason_is_set_only_if_classifier_contradicts_boxes(rows, probabilities, reason):
    result = get_rejection_reason(make_predictions(*rows), torch.tensor(probabilities), ["cat", "couch"])
    assert reason in result if reason else result is None


class FakeLabeler(Labeler):
    """Finds one class filling any image that is 451 pixels wide."""

    default_threshold, class_mask = 0.2, torch.tensor([True, True])

    def __init__(self, label):
        self.name, self.label = f"scripted {label}", label

    def predict(self, image):
        return torch.tensor([[0.5, 0.5, 1, 1]]), 0.5 * (image.shape[1] == 451) * torch.eye(2)[[self.label]]


@pytest.fixture
def cat_labels(tmp_path):
    """A label file for two images of a cat, of which `FakeLabeler` detects only the first."""
    Image.fromarray(load_photo("chelsea")).save(tmp_path / "seen.png")
    Image.fromarray(load_photo("chelsea")[:, :450]).save(tmp_path / "missed.png")
    coco = {
        "images": [{"id": name, "file_name": f"{name}.png"} for name in ("seen", "missed")],
        "annotations": [{"image_id": name, "category_id": 1, "bbox": CAT_BOX} for name in ("seen", "missed")],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (tmp_path / "ground_truth.json").write_text(json.dumps(coco))
    return tmp_path / "ground_truth.json"


def test_annotator_coco_output_omits_rejected_images(cat_labels, tmp_path):
    vocabulary = Vocabulary({"cat": ["imagenet:281-285"], "boat": []})
    classifier = ConceptClassifier("resnet18.a1_in1k", vocabulary)
    annotator = Annotator(vocabulary.class_names, [FakeLabeler(0), FakeLabeler(0), FakeLabeler(1)], classifier, 0.35)
    results = [annotator(tmp_path / name) for name in ("seen.png", "missed.png")]
    coco = annotator.convert_to_coco(results, tmp_path / "out")
    assert list(coco["info"]["rejected"]) == ["../missed.png"]
    assert "Egyptian cat" in coco["images"][0]["concepts"]
    assert coco["annotations"][0]["score"] == pytest.approx(0.8 * 2 / 3, abs=1e-3)

    (tmp_path / "out").mkdir()
    (tmp_path / "out/labels.json").write_text(json.dumps(coco))
    ((image, boxes),) = read_labels(tmp_path / "out/labels.json").load_examples()
    assert image.shape == (300, 451, 3)
    assert {name: b.tolist() for name, b in boxes.items()} == {"cat": [CAT_BOX]}
    rows = [
        row.split("|") for row in format_quality_table(annotator, results, read_labels(cat_labels)).splitlines()[2:]
    ]
    assert [float(row[3]) for row in rows] == [50.5, 50.5, 0, 50.5, 100, 0]


@pytest.mark.parametrize("config", ["once_dinov2_s_base60", "once_r18_base60", "once_stage1", "baselines/maml"])
def test_trainer_with_held_out_classes_rejects_model_labels(config, tmp_path):
    labels = write_coco(tmp_path / "labels.json", [0])
    labels.write_text(json.dumps(json.loads(labels.read_text()) | {"info": {"model_labelled": ["a detector"]}}))
    cfg = model_zoo.get_config(config)
    cfg.DATASETS.TRAIN = (register_label_file(labels),)
    with pytest.raises(LabelError, match="ALLOW_MODEL_LABELS"):
        OnceTrainer(cfg)


@pytest.mark.slow
def test_annotate_tool_with_real_detectors_labels_readable_images(cat_labels, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    command = [sys.executable, TOOLS / "annotate.py", tmp_path, "--output", tmp_path / "labels.json"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1
    assert "broken.jpg" in run.stderr
    examples = list(read_labels(tmp_path / "labels.json").load_examples())
    assert len(examples) == 2
    assert all((boxes["cat"][0, 2:] - boxes["cat"][0, :2]).prod() > 80_000 for _, boxes in examples)
    assert "exists already" in subprocess.run(command, capture_output=True, text=True).stderr
