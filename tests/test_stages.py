"""The paper's two training stages."""

import json
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from once_d2 import Detector
from once_d2.codes import CODE_SOURCE_REGISTRY
from once_d2.codes.class_store import get_codes
from once_d2.engine.trainer import OnceTrainer
from once_d2.errors import ClassFileError, LabelError, ModelError

from .runs import (
    Interrupt,
    format_options,
    load_final_weights,
    make_tiny_config,
    make_tiny_settings,
    register_label_file,
    run_train_net,
    train,
)
from .scenes import SHAPES, edit_json, make_examples, make_scene, write_coco

UNFROZEN = {"MODEL.RESNET_DECONV.FREEZE_ENCODER": False}


def select_by_prefix(prefix, weights):
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


@pytest.fixture(scope="module")
def both_stages(train_labels, tmp_path_factory):
    """The directories of a Stage I and a Stage II run in which the encoders train, as in the paper."""
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    train(make_tiny_config(train_labels, one, changes=UNFROZEN))
    train(make_tiny_config(train_labels, two, one, UNFROZEN))
    return one, two


@pytest.mark.slow
def test_quick_configs_learn_base_and_novel_classes(in_tmp_directory, tmp_path):
    def run_training(stage):
        run_train_net(f"quick/once_stage{stage}")
        directory = tmp_path / f"output/quick/once_stage{stage}"
        events = EventAccumulator(str(directory)).Reload()
        assert "loss_heatmap" in events.Tags()["scalars"]
        assert len(events.Images("heatmaps")) > 1
        return json.loads((directory / "metrics.json").read_text().splitlines()[-1])

    first, second = run_training(1), run_training(2)
    assert first["once_shapes_test/AP50"] >= 60
    assert second["once_shapes_test/novel/AP50"] >= 30
    assert second["once_shapes_test/base/AP"] == first["once_shapes_test/AP"]


@pytest.mark.slow
def test_stage_two_changes_only_generator(both_stages):
    one, two = map(load_final_weights, both_stages)
    for prefix in ("backbone.", "head.", "code_book."):
        torch.testing.assert_close(select_by_prefix(prefix, two), select_by_prefix(prefix, one), atol=0, rtol=0)
    encoder, clone = (
        select_by_prefix("backbone.encoder.trunk.", one),
        select_by_prefix("code_source.encoder.trunk.", two),
    )
    assert not clone["conv1.weight"].equal(encoder["conv1.weight"])
    assert all(clone[key].equal(value) for key, value in encoder.items() if "running" in key)


@pytest.mark.slow
def test_generator_starts_as_copy_of_trained_encoder(both_stages, train_labels, tmp_path):
    start = train(make_tiny_config(train_labels, tmp_path, both_stages[0], UNFROZEN | {"SOLVER.BASE_LR": 0.0}))
    trained = select_by_prefix("backbone.encoder.", load_final_weights(both_stages[0]))
    torch.testing.assert_close(select_by_prefix("code_source.encoder.", start), trained, atol=0, rtol=0)


@pytest.mark.slow
def test_enroll_with_generator_averages_one_pass_without_backbone(both_stages):
    detector = Detector.load(both_stages[1], base_classes=True)
    passes = []
    detector.model.backbone.register_forward_hook(lambda *_: passes.append("extractor"))
    detector.model.code_source.encoder.register_forward_hook(lambda *_: passes.append("generator"))
    image, boxes = make_scene(0)
    boxes = [*boxes["ball"], boxes["cone"][0]]
    detector.enroll("all", [(image, boxes)])
    assert passes == ["generator"]
    for index, box in enumerate(boxes):
        detector.enroll(str(index), [(image, [box])])
    codes = get_codes(detector.get_snapshot().classes)
    assert codes["all"].shape == (3, 17)
    assert not codes["0"].equal(codes["2"])
    torch.testing.assert_close(codes["all"], (codes["0"] + codes["1"] + codes["2"]) / 3)


@pytest.mark.slow
def test_enroll_with_unsupported_source_raises(both_stages):
    one, two = (Detector.load(directory, base_classes=True) for directory in both_stages)
    for detector, name, source, message in [
        (one, "new", None, "another source"),
        (one, "new", "generator", "needs training"),
        (two, "ball", None, "take no examples"),
        (two, "new", "prototype", "choose from .*generator"),
    ]:
        with pytest.raises(ValueError, match=message):
            detector.enroll(name, make_examples("ball"), source=source)
        assert detector.class_names == list(SHAPES)


@pytest.mark.slow
def test_load_classes_requires_same_generator_encoder(both_stages, stage_one, train_labels, tmp_path):
    def run_training(name, start, changes):
        train(make_tiny_config(train_labels, tmp_path / name, start, changes))
        return Detector.load(tmp_path / name)

    def transfer_classes(source_detector, target_detector):
        source_detector.enroll("new", make_examples("ball"))
        source_detector.save_classes(tmp_path / "classes")
        target_detector.load_classes(tmp_path / "classes")
        return target_detector.class_names

    assert transfer_classes(run_training("a", stage_one, {}), run_training("b", stage_one, {"SEED": 1})) == ["new"]
    with pytest.raises(ClassFileError, match="features"):
        transfer_classes(Detector.load(both_stages[1]), run_training("c", both_stages[0], UNFROZEN | {"SEED": 1}))


def test_stage_two_config_without_matching_weights_raises(stage_one, train_labels, tmp_path):
    cfg = make_tiny_config(train_labels, tmp_path, stage_one)
    with pytest.raises(ModelError, match="code_source"):
        Detector(cfg)
    cfg.MODEL.WEIGHTS = ""
    with pytest.raises(ModelError, match="Stage I"):
        OnceTrainer(cfg)


def test_held_out_boxes_train_only_their_own_codes(tmp_path):
    def train_weights(labels):
        changes = {"MODEL.ONCE.LEARNED.HELD_OUT": ["ball"], "INPUT.AUGMENT.OBJECT_SHARES": "()"}
        changes["INPUT.AUGMENT.SCALES"] = "(2.0, 2.0)"  # Every crop then holds as many objects.
        return train(make_tiny_config(labels, tmp_path / "run", changes=changes))

    def move_balls(coco):
        for annotation in (a for a in coco["annotations"] if a["category_id"] == 7):
            annotation["bbox"] = [100 - annotation["id"], 50, 200, 150]  # Equal boxes would be read as one.

    labels = write_coco(tmp_path / "labels.json", range(4))
    before, after = train_weights(labels), train_weights(edit_json(labels, move_balls))
    changed = {key for key in before if not before[key].equal(after[key])}
    assert changed == {"learned_codes.own", "code_book.0.code"}


@pytest.mark.parametrize(("metrics", "best"), [([1, 3, 2, 2], 2), ([1, 2, 1, 3, 2], 4), ([1, 2, 3, 4, 5], 5)])
def test_early_stopping_stops_after_patience_and_keeps_best_weights(train_labels, tmp_path, monkeypatch, metrics, best):
    snapshots, remaining = [], list(metrics)

    def compute_metric(trainer):
        with patch("once_d2.engine.trainer.evaluate_model") as evaluate:
            trainer._validation(MagicMock())
        validation_files, trained = (
            {r["file_name"] for r in d.records} for d in (evaluate.call_args.args[2], trainer.data_loader)
        )
        assert validation_files
        assert not validation_files & trained
        snapshots.append({key: value.clone() for key, value in trainer.model.state_dict().items()})
        return remaining.pop(0)

    monkeypatch.setattr(OnceTrainer, "_compute_held_out_ap", compute_metric)
    changes = {"SOLVER.EARLY_STOPPING.PERIOD": 1, "SOLVER.EARLY_STOPPING.PATIENCE": 2, "SOLVER.MAX_ITER": 5}
    final = train(make_tiny_config(train_labels, tmp_path, changes=changes | {"MODEL.ONCE.LEARNED.HELD_OUT": ["cone"]}))
    assert not remaining
    measured_afterwards = {key: value for key, value in final.items() if key.startswith("code_space.")}
    torch.testing.assert_close(final, snapshots[best - 1] | measured_afterwards, atol=0, rtol=0)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.slow
def test_resume_after_interrupt_is_bitwise_identical(stage, stage_one, train_labels, tmp_path):

    def make_config(name):
        changes = {"SOLVER.MAX_ITER": 6, "SOLVER.CHECKPOINT_PERIOD": 2, "MODEL.RESNET_DECONV.DROPOUT": 0.3}
        if stage == 1:
            changes |= {"SOLVER.EARLY_STOPPING.PERIOD": 2, "MODEL.ONCE.LEARNED.HELD_OUT": ["cone"]}
        return make_tiny_config(train_labels, tmp_path / name, stage_one if stage == 2 else None, changes)

    with pytest.raises(KeyboardInterrupt):
        train(make_config("run"), hooks=[Interrupt(3)])
    assert not (tmp_path / "run/model_final.safetensors").exists()
    torch.testing.assert_close(train(make_config("run"), resume=True), train(make_config("whole")), atol=0, rtol=0)


def test_trainer_with_support_from_test_images_raises(stage_one, train_labels, tmp_path):
    changes = {
        "DATASETS.TEST": (register_label_file(train_labels),),
        "DATASETS.SUPPORT": register_label_file(train_labels),
    }
    with pytest.raises(LabelError, match="are test images"):
        OnceTrainer(make_tiny_config(train_labels, tmp_path, stage_one, changes))


SOURCE = """
import torch
from once_d2.codes import CODE_SOURCE_REGISTRY, CodeSource
from once_d2.codes.space import pool_boxes


@CODE_SOURCE_REGISTRY.register()
class Pooled(CodeSource):
    def __init__(self, cfg):
        super().__init__()
        channels = cfg.MODEL.ONCE.LINEAR_HEAD.CHANNELS
        self.to_code = torch.nn.Linear(channels, 3 * (channels + 1))

    def observe(self, observation, space):
        objects = pool_boxes(observation.cells, observation.boxes)
        return {"sum": objects.sum(0), "count": torch.tensor(len(objects))}

    def merge(self, earlier, later):
        return {key: earlier[key] + later[key] for key in earlier}

    def solve(self, statistics, space):
        return self.to_code(statistics["sum"] / statistics["count"] - space.mean).view(3, -1)
"""


@pytest.mark.slow
def test_train_net_with_imported_source_trains_and_evaluates_it(stage_one, train_labels, tmp_path, monkeypatch):
    (tmp_path / "pooled.py").write_text(SOURCE)
    test = write_coco(tmp_path / "test/labels.json", [20])
    settings = make_tiny_settings(
        tmp_path / "run", stage_one, {"MODEL.ONCE.CODE_SOURCE": "pooled", "SOLVER.MAX_ITER": 40}
    )
    files = ["--train-labels", train_labels, "--test-labels", test, "--support-labels", train_labels]
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(CODE_SOURCE_REGISTRY, "_obj_map", dict(CODE_SOURCE_REGISTRY))
    run_train_net("quick/once_stage2", "--import", "pooled", *files, *format_options(settings))
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.json").read_text().splitlines()]
    assert lines[1]["total_loss"] < lines[0]["total_loss"]
    assert np.isfinite(lines[-1][f"{test}/seen/AR"])
