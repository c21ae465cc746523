"""One object under several labels, and several objects of which only a few are boxed."""

import json
from itertools import combinations

import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

from once_d2.results.drawing import draw_detections
from once_d2.results.objects import merge_labels
from once_d2_cli.main import main

from .scenes import make_crowd_scene, make_examples, make_scene


def make_random_detections(seed, count):
    generator = torch.Generator().manual_seed(seed)
    corners = 200 * torch.rand(count, 2, generator=generator) ** 3
    boxes = Boxes(torch.cat([corners, corners + 60 + 20 * torch.rand(count, 2, generator=generator)], 1))
    scores, classes = torch.rand(count, generator=generator) + 0.01, torch.randint(4, (count,), generator=generator)
    return Instances((300, 300), pred_boxes=boxes, scores=scores, pred_classes=classes)


@given(st.integers(0, 1000), st.integers(0, 30))
def test_merge_labels_gives_distinct_objects_and_keeps_every_label(seed, count):
    detections = make_random_detections(seed, count)
    objects = merge_labels(detections, 4)
    assert objects.class_scores.shape == (len(objects), 4)
    assert not detections.has("class_scores")
    assert (box_iou(objects.pred_boxes.tensor, objects.pred_boxes.tensor).triu(1) <= 0.6).all()
    assert objects.class_scores.amax(1).equal(objects.scores)
    assert objects.class_scores.argmax(1).equal(objects.pred_classes)
    is_overlapping = box_iou(objects.pred_boxes.tensor, detections.pred_boxes.tensor) > 0.6
    assert (is_overlapping & (objects.class_scores[:, detections.pred_classes] >= detections.scores)).any(0).all()


@given(st.integers(0, 1000), st.integers(0, 30))
def test_draw_detections_captions_do_not_overlap(seed, count):
    captions = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ImageDraw.ImageDraw, "text", lambda draw, xy, text, _, font: captions.append(draw.textbbox(xy, text, font))
        )
        draw_detections(
            Image.new("RGB", (300, 300)), make_random_detections(seed, count), ["ant", "bee", "cicada", "d"]
        )
    assert bool(captions) == bool(count)
    assert all(box_iou(torch.tensor([a]), torch.tensor([b])) == 0 for a, b in combinations(captions, 2))


@pytest.mark.slow
def test_detect_labels_option_gives_separate_merged_or_best_labels(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    detector.enroll("ball", make_examples("ball"))
    detector.enroll("toy", make_examples("ball", [2]))
    image = make_scene(5)[0]
    objects = detector.detect_objects(image)
    assert objects.class_scores.shape == (2, 2)
    assert (objects.class_scores >= 0.5).all()

    detector.save_classes("classes.safetensors")
    Image.fromarray(image).save("a.png")

    def run_detect(labels):
        assert main(["detect", "a.png", "--labels", labels]) == 0
        return json.loads((tmp_path / "output/detect/detections.json").read_text())[0]["detections"]

    separate, merged, best = map(run_detect, ("separate", "merged", "best"))
    assert len(separate) == 4
    assert [sorted(each.pop("labels")) for each in merged] == [["ball", "toy"]] * 2
    assert merged == best
    assert [each["class"] for each in best] == [detector.class_names[c] for c in objects.pred_classes]


@pytest.mark.parametrize("source", ["ridge", "prototype"])
@pytest.mark.parametrize("seed", range(2))
def test_detect_with_3_of_20_annotated_finds_all_20(detector, source, seed):
    image, boxes = make_crowd_scene(seed)
    detector.enroll("ball", [(image, boxes[:3])], source=source)
    detections = detector.detect(image).pred_boxes.tensor
    assert len(detections) == 20
    assert (box_iou(torch.tensor(boxes), detections).amax(1) > 0.7).all()
