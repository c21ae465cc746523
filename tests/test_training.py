"""What holds for training either head on DINOv2."""

import json
import shutil

import pytest
import torch
from detectron2.engine import CallbackHook
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from once_d2 import Detector, model_zoo
from once_d2.data import register_classes
from once_d2.structures.tiles import to_tensor

from .runs import (
    DEFAULT_MODEL,
    GUIDED_MODEL,
    SMALL_HEADS,
    Interrupt,
    make_head_config,
    make_head_options,
    register_label_file,
    run_train_net,
    train,
)
from .scenes import SHAPES, edit_json, make_scene, write_coco


@pytest.fixture(scope="module", params=SMALL_HEADS)
def config_name(request):
    return request.param


@pytest.fixture(scope="module")
def trained_directory(config_name, tmp_path_factory):
    """Holds train.json, test.json, and the output of train_net.py in run/."""
    directory = tmp_path_factory.mktemp("trained")
    files = ["--train-labels", write_coco(directory / "train.json", range(12))]
    files += ["--test-labels", write_coco(directory / "test.json", range(20, 24))]
    changes = {"SOLVER.MAX_ITER": 200 if config_name == "Base-DINOv2" else 120}
    run_train_net(config_name, *files, *make_head_options(config_name, directory, changes))
    return directory


def read_metric(directory, name):
    return json.loads((directory / "run/metrics.json").read_text().splitlines()[-1])[f"{directory}/test.json/{name}"]


@pytest.mark.slow
def test_train_net_on_coco_file_learns_and_saves_loadable_model(trained_directory):
    assert read_metric(trained_directory, "AP50") > 80
    assert Detector.load(trained_directory / "run", base_classes=True).class_names == list(SHAPES)


@pytest.mark.slow
def test_train_net_eval_only_reproduces_results_and_keeps_config(config_name, trained_directory, tmp_path, capsys):
    run = shutil.copytree(trained_directory / "run", tmp_path / "run")
    saved_config = (run / "config.yaml").read_text()
    expected, actual = (directory / "inference/0/coco_instances_results.json" for directory in (run, run / "eval"))
    arguments = [
        "--test-labels",
        trained_directory / "test.json",
        "--eval-only",
        *make_head_options(config_name, tmp_path),
    ]
    run_train_net(config_name, *arguments, "MODEL.WEIGHTS", run / "model_final.pth")
    assert f"{read_metric(trained_directory, 'AP'):.2f}" in capsys.readouterr().out
    assert actual.read_bytes() == expected.read_bytes()
    assert (run / "config.yaml").read_text() == saved_config

    # A config's own MODEL.WEIGHTS only initializes training, so the run's final weights take precedence.
    actual.unlink()
    second_phase = tmp_path / "second_phase.yaml"
    second_phase.write_text(f"_BASE_: {model_zoo.get_config_file(config_name)}\nMODEL:\n  WEIGHTS: initial.safetensors")
    run_train_net(config_name, "--config-file", second_phase, *arguments)
    assert actual.read_bytes() == expected.read_bytes()


@pytest.mark.slow
def test_resume_with_any_worker_count_is_bitwise_identical(config_name, labels, tmp_path):
    def make_config(name, worker_count=0):
        changes = {"OUTPUT_DIR": tmp_path / name, "SOLVER.CHECKPOINT_PERIOD": 2, "DATALOADER.NUM_WORKERS": worker_count}
        return make_head_config(config_name, labels, tmp_path, changes)

    expected, start_iterations = train(make_config("whole")), []
    with pytest.raises(KeyboardInterrupt):
        train(make_config("interrupted"), hooks=[Interrupt(3)])
    for worker_count in (0, 2):
        name = shutil.copytree(tmp_path / "interrupted", tmp_path / f"workers_{worker_count}").name
        hook = CallbackHook(before_train=lambda trainer: start_iterations.append(trainer.start_iter))
        torch.testing.assert_close(train(make_config(name, worker_count), True, [hook]), expected, atol=0, rtol=0)
    assert start_iterations == [2, 2]


@pytest.mark.slow
def test_train_with_novel_boxes_gives_identical_weights(config_name, labels, tmp_path):
    register_classes(str(tmp_path), register_label_file(labels), ["crate", "cone"])
    expected = train(make_head_config(config_name, labels, tmp_path, {"DATASETS.TRAIN": (str(tmp_path),)}))
    edit_json(labels, lambda coco: coco.update(annotations=[a for a in coco["annotations"] if a["category_id"] != 7]))
    torch.testing.assert_close(train(make_head_config(config_name, labels, tmp_path)), expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", [GUIDED_MODEL, DEFAULT_MODEL])
@pytest.mark.parametrize("box_counts", [(0, 0), (0, 2), (1, 2)])
def test_losses_with_few_or_no_boxes_have_finite_gradients(name, box_counts):
    model, batch = model_zoo.get(name, trained=True), []
    for seed, count in enumerate(box_counts):
        image, boxes = make_scene(seed)
        gt_boxes = Boxes(torch.tensor(boxes["ball"][:count]))
        instances = Instances((240, 320), gt_boxes=gt_boxes, gt_classes=torch.zeros(count, dtype=torch.int64))
        support = [[(to_tensor(image), torch.tensor(boxes["ball"]))]]
        batch.append({"queries": [{"image": to_tensor(image), "instances": instances}], "support": support})
    with EventStorage():
        sum(model(batch).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    assert not model.backbone.training
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())
