"""Several processes, accumulation, mixed precision, and detectron2's own trainer and predictor."""

import json
import subprocess

import pytest
import torch
from detectron2.engine import DefaultPredictor, DefaultTrainer
from torchvision.ops import box_iou

from once_d2 import Detector, model_zoo
from once_d2.config import load_config
from once_d2.engine.trainer import OnceTrainer

from .photos import load_photo
from .runs import (
    format_options,
    load_final_weights,
    make_tiny_config,
    make_tiny_settings,
    make_train_net_command,
    register_label_file,
    train,
)
from .scenes import SHAPES, make_examples, make_scene, write_coco

# Adam turns the rounding noise of a gradient near zero into a whole step, so a few weights may differ by that step.
LEARNING_RATE = 1e-3
ADAM = {"SOLVER.OPTIMIZER": "adam", "SOLVER.BASE_LR": LEARNING_RATE, "MODEL.ONCE.LEARNED.HELD_OUT": ["cone"]}


def assert_same_training(actual, expected):
    for key, value in expected.items():
        if "running_" in key:  # detectron2's shared BatchNorm keeps the biased variance.
            torch.testing.assert_close(actual[key], value, atol=1e-3, rtol=1e-2)
        elif key == "code_space.axes":  # Eigenvectors have no fixed sign, so compare the covariance that they give.
            selected, other = (w[key] * w["code_space.variances"] @ w[key].T for w in (actual, expected))
            torch.testing.assert_close(selected, other, atol=1e-3, rtol=1e-2)
        elif key.startswith("code_space."):  # Measured through that BatchNorm.
            torch.testing.assert_close(actual[key], value, atol=1e-3, rtol=1e-2)
        elif value.is_floating_point() and value.numel():
            assert (actual[key] - value).abs().mean() < LEARNING_RATE / 100, key


@pytest.mark.parametrize(("stage", "machines"), [(1, 1), (2, 2)])
@pytest.mark.slow
def test_train_with_two_processes_matches_one(stage, machines, stage_one, train_labels, tmp_path):
    start, test = stage_one if stage == 2 else None, write_coco(tmp_path / "test/labels.json", range(20, 23))
    changes = ADAM | {"MODEL.ONCE.LINEAR_HEAD.SCORE_FLOOR": 0.0, "SOLVER.EARLY_STOPPING.PERIOD": 3 * (stage == 1)}
    options = format_options(make_tiny_settings(tmp_path / "two", start, changes | {"SOLVER.IMS_PER_PASS": stage - 1}))
    layout = [
        "--num-gpus",
        str(2 // machines),
        "--num-machines",
        str(machines),
        "--dist-url",
        f"file://{tmp_path}/meet",
    ]
    command = make_train_net_command(
        f"quick/once_stage{stage}", *layout, "--train-labels", train_labels, "--test-labels", test
    )
    launched = [subprocess.Popen([*command, "--machine-rank", str(rank), *options]) for rank in range(machines)]
    assert [process.wait(300) for process in launched] == [0] * machines

    alone = train(make_tiny_config(train_labels, tmp_path / "one", start, changes))
    assert_same_training(load_final_weights(tmp_path / "two"), alone)
    predictions = json.loads((tmp_path / "two/inference/0/coco_instances_results.json").read_text())
    assert {prediction["image_id"] for prediction in predictions} == {20, 21, 22}


@pytest.mark.slow
def test_train_with_gradient_accumulation_matches_one_pass(stage_one, train_labels, tmp_path):
    def train_weights(**changes):
        return train(make_tiny_config(train_labels, tmp_path, stage_one, ADAM | changes))

    whole = train_weights()
    assert_same_training(train_weights(**{"SOLVER.IMS_PER_PASS": 3}), whole)
    with pytest.raises(AssertionError):
        assert_same_training(train_weights(**{"SOLVER.IMS_PER_BATCH": 2}), whole)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_train_with_amp_uses_half_precision_and_matches_loss(
    stage, dtype, stage_one, train_labels, tmp_path, monkeypatch
):
    monkeypatch.setattr("once_d2.engine.step.get_amp_dtype", lambda device: dtype)

    def run_step(amp):
        changes = {"SOLVER.AMP.ENABLED": amp, "SOLVER.MAX_ITER": 1, "SOLVER.IMS_PER_BATCH": 2}
        trainer = OnceTrainer(make_tiny_config(train_labels, tmp_path, stage_one if stage == 2 else None, changes))
        trainer.resume_or_load(False)
        observed = set()  # Leaves out the measuring of the background, which ends Stage I.
        trainer.model.backbone.decoder[0][0].register_forward_hook(
            lambda layer, _, output: observed.add(output.dtype) if layer.training or stage == 2 else None
        )
        trainer.train()
        return observed, trainer.storage.latest()["total_loss"][0], trainer._trainer.grad_scaler.is_enabled()

    (plain_types, plain_loss, _), (types, loss, scaled) = run_step(False), run_step(True)
    assert (plain_types, types, scaled) == ({torch.float32}, {dtype}, dtype == torch.float16)
    assert loss == pytest.approx(plain_loss, rel=0.02)


def run_default_trainer(cfg):
    """The weights before and after detectron2's own trainer, and what its own predictor then finds."""
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(False)
    before = {key: value.clone() for key, value in trainer.model.state_dict().items()}
    trainer.train()
    cfg.MODEL.WEIGHTS = f"{cfg.OUTPUT_DIR}/model_final.pth"
    after = Detector(cfg, base_classes=True).model.state_dict()  # Strict about what the checkpoint holds.
    predictor = DefaultPredictor(cfg)
    changed = {key.split(".")[0] for key in before if not before[key].equal(after[key])}
    return changed, predictor.model.code_book.names, predictor(make_scene(0)[0][..., ::-1])["instances"]


@pytest.mark.parametrize(
    ("stage", "trained"), [(1, {"backbone", "head", "learned_codes", "code_book"}), (2, {"code_source"})]
)
def test_default_trainer_and_predictor_run_both_stages(stage, trained, stage_one, train_labels, tmp_path):
    changes = {"MODEL.ONCE.LINEAR_HEAD.SCORE_FLOOR": 0.0}
    changed, names, detections = run_default_trainer(
        make_tiny_config(train_labels, tmp_path, stage_one if stage == 2 else None, changes)
    )
    assert changed == trained
    assert names == list(SHAPES)
    assert detections.image_size == (240, 320)
    assert set(detections.pred_classes.tolist()) == {0, 1, 2}


@pytest.mark.parametrize("config", ["Base-Guided", "Base-DINOv2"])
@pytest.mark.slow
def test_default_trainer_trains_dinov2_heads(config, train_labels, tmp_path):
    settings = {"DATASETS.TRAIN": (register_label_file(train_labels),), "OUTPUT_DIR": tmp_path, "MODEL.DEVICE": "cpu"}
    settings |= {"SOLVER.MAX_ITER": 2, "SOLVER.IMS_PER_BATCH": 2, "INPUT.MIN_SIZE_TRAIN": (112,)}
    cfg = load_config(model_zoo.get_config_file(config), format_options(settings))
    assert run_default_trainer(cfg)[0] == {"head", "code_space"}
    detector = Detector(cfg)
    detector.enroll("ball", make_examples("ball"))
    scores = detector.detect(make_scene(3)[0], threshold=0.0).scores
    assert len(scores) > 0
    assert scores.isfinite().all()


@pytest.mark.parametrize("name", model_zoo.list_models())
@pytest.mark.slow
def test_default_predictor_with_zoo_model_detects_cup(name):
    predictor = DefaultPredictor(model_zoo.get_config(name, trained=True))
    detections = predictor(load_photo("coffee")[..., ::-1])["instances"].to("cpu")
    best_cup = detections[detections.pred_classes == predictor.model.code_book.names.index("cup")].pred_boxes.tensor[:1]
    assert box_iou(best_cup, torch.tensor([[170, 15, 410, 305]])) > 0.5
