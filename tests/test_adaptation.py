import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from once_d2 import Detector, model_zoo
from once_d2.adaptation import adapt
from once_d2.adaptation.ignore_regions import find_ignore_regions
from once_d2.data import read_labels
from once_d2.evaluation import evaluate_model
from once_d2.structures.tiles import to_tensor
from once_d2_cli.main import main

from .runs import DEFAULT_MODEL, GUIDED_MODEL, load_detector, load_final_weights
from .scenes import edit_json, make_crowd_scene, make_examples, make_scene, write_coco


def enlarge_boxes(coco):
    """Add 10 pixels to each side of every box."""
    for annotation in coco["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation["bbox"] = [x - 10, y - 10, width + 20, height + 20]


@pytest.mark.slow
def test_adapt_on_loose_boxes_improves_ap_and_leaves_inputs_unchanged(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # So that training alone must learn the loose boxes.
    monkeypatch.setattr(detector.model, "solver", replace(detector.model.solver, calibrates_boxes=False))
    support, test = (
        edit_json(write_coco(tmp_path / f"{s[0]}/labels.json", s), enlarge_boxes) for s in ([0, 1], [5, 6])
    )
    detector.enroll_dataset(support)
    detector.save_classes("classes.safetensors")
    files = [Path("classes.safetensors"), Path(model_zoo.get_checkpoint_url(model_zoo.DEFAULT_MODEL))]
    before = [path.read_bytes() for path in files]

    assert main(["adapt", str(support)]) == 0
    adapted = Detector.load("output/adapted")
    adapted.load_classes("classes.safetensors")
    old, new = (
        evaluate_model(d.predictor, d.get_snapshot().classes, read_labels(test), tmp_path).mean()["AP"]
        for d in (detector, adapted)
    )
    assert new > old + 15
    assert [path.read_bytes() for path in files] == before
    assert sorted(path.name for path in Path("output").rglob("*")) == [
        "adapted",
        "config.yaml",
        "model_final.safetensors",
    ]


@pytest.mark.parametrize(
    ("model", "trained"), [(GUIDED_MODEL, "head"), (DEFAULT_MODEL, "head"), ("once_r18_base60", "code_source")]
)
@pytest.mark.slow
def test_adapt_with_same_seed_changes_only_trainable_part_identically(model, trained, tmp_path):
    dataset = read_labels(write_coco(tmp_path / "labels.json", [0])).select_classes(["ball"]).sample(1, seed=0)
    for name in "ab":
        adapt(model, dataset, tmp_path / name, steps=2)
    first, original = load_final_weights(tmp_path / "a"), load_detector(model, base_classes=True)
    torch.testing.assert_close(load_final_weights(tmp_path / "b"), first, atol=0, rtol=0)
    assert {key.split(".")[0] for key, v in original.model.state_dict().items() if not v.cpu().equal(first[key])} == {
        trained
    }
    original.enroll("ball", make_examples("ball"))
    original.save_classes(tmp_path / "classes")
    Detector.load(tmp_path / "a").load_classes(tmp_path / "classes")


@pytest.mark.slow
def test_adapt_linear_model_trains_subnetworks_and_rejects_original_class_files(labels, tmp_path):
    adapt("linear_r50_base60", read_labels(labels).sample(1, seed=0), tmp_path / "adapted", steps=2)
    weights, original = load_final_weights(tmp_path / "adapted"), load_detector("linear_r50_base60", base_classes=True)
    changed = {key for key, value in original.model.state_dict().items() if not value.cpu().equal(weights[key])}
    assert changed
    assert all(key.startswith("backbone.subnetworks.") for key in changed)
    original.enroll("ball", make_examples("ball"))
    original.save_classes(tmp_path / "classes")
    with pytest.raises(ValueError, match="features"):
        Detector.load(tmp_path / "adapted").load_classes(tmp_path / "classes")


def test_find_ignore_regions_with_unannotated_instances_marks_them(detector, tmp_path):
    image, boxes = make_crowd_scene(0)
    Image.fromarray(image).save(tmp_path / "crowd.png")
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [x, y, 60, 60]} for x, y, *_ in boxes[:3]]
    coco = {"images": [{"id": 1, "file_name": "crowd.png"}], "categories": [{"id": 1, "name": "ball"}]}
    (tmp_path / "labels.json").write_text(json.dumps(coco | {"annotations": annotations}))
    (result,) = find_ignore_regions(detector.predictor, read_labels(tmp_path / "labels.json"))
    ignored_centers = result.objects[result.objects.gt_ignore].gt_boxes.get_centers()
    distances = torch.cdist(Boxes(torch.tensor(boxes)).get_centers(), ignored_centers).amin(1)
    assert (distances[:3] > 30).all()
    assert (distances[3:] < 10).all()
    assert detector.class_names == []


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        (GUIDED_MODEL, "loss_locator_score"),
        (DEFAULT_MODEL, "loss_center"),
        ("once_r18_base60", "loss_heatmap"),
        ("linear_r50_base60", "loss_heatmap"),
    ],
)
def test_losses_with_ignored_box_have_no_background_gradient(name, loss):
    model = load_detector(name).model
    features = model.extract_features(to_tensor(make_scene(0)[0]))

    def compute_gradient(boxes):
        codes = model.solve_base_classes()["sports ball"].code[None, None].clone().requires_grad_()
        flags = {
            "gt_classes": torch.zeros(len(boxes), dtype=torch.int64),
            "gt_ignore": torch.ones(len(boxes), dtype=torch.bool),
        }
        ground_truth = Instances((240, 320), gt_boxes=Boxes(torch.tensor(boxes)), **flags).to(model.device)
        return torch.autograd.grad(model.head.losses(features, model.code_space, codes, [ground_truth])[loss], codes)[0]

    assert compute_gradient([]).any()
    assert not compute_gradient([[0, 0, 400, 300]]).any()


def test_adapt_with_bad_input_writes_nothing(labels, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    dataset = read_labels(labels)
    with pytest.raises(FileExistsError, match="mine"):
        adapt(GUIDED_MODEL, dataset, tmp_path / "mine")
    with pytest.raises(ValueError, match="no box"):
        adapt(GUIDED_MODEL, dataset.select_classes([]), tmp_path / "new")
    (labels.parent / "1.png").write_bytes(b"damaged")
    with pytest.raises(OSError, match="1.png"):
        adapt(GUIDED_MODEL, dataset, tmp_path / "new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine", "support"]
