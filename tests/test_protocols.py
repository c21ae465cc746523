"""The paper's protocols and baselines."""

import json
import runpy
import statistics
import sys
import uuid
from copy import deepcopy

import pytest
import torch
from PIL import Image

from once_d2 import model_zoo
from once_d2.baselines import BASELINES, TuningOptions
from once_d2.baselines.maml import _make_labeled_image
from once_d2.baselines.tuning import fine_tune_model
from once_d2.codes.class_store import get_codes
from once_d2.data import register_task
from once_d2.engine.trainer import OnceTrainer
from once_d2.errors import LabelError, ModelError
from once_d2.evaluation.metrics import METRICS, EvaluationResult
from once_d2.modeling.code_generators.learned import LearnedCodes
from once_d2.protocols import (
    Benchmark,
    Learner,
    Run,
    run_batch_protocol,
    run_joint_protocol,
    run_sequential_protocol,
    write_report,
)

from .runs import TOOLS, format_options, make_tiny_config, register_label_file, train
from .scenes import edit_json, write_coco

BALL, CRATE, CONE = 7, 0, 3
BASELINE_CONFIGS = {"maml": "Base-MAML", "feature-reweight": "Base-FeatureReweight"}


def keep_categories(labels, ids):
    def filter_coco(coco):
        coco["categories"] = [category for category in coco["categories"] if category["id"] in ids]
        coco["annotations"] = [a for a in coco["annotations"] if a["category_id"] in ids]

    return edit_json(labels, filter_coco)


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    """Balls are the base class; crates and cones are novel."""
    directory = tmp_path_factory.mktemp("task")
    keep_categories(write_coco(directory / "train.json", range(4)), {BALL})
    write_coco(directory / "test.json", [10, 11])
    for seed in (0, 1):
        keep_categories(write_coco(directory / f"support_4shot_seed{seed}.json", [20 + seed, 30 + seed]), {CRATE, CONE})
    return directory


@pytest.fixture
def benchmark(task_directory):
    register_task(name := uuid.uuid4().hex, task_directory)
    return Benchmark(name, [4], [0])


def make_method_config(method, task_directory, start, directory):
    cfg = make_tiny_config(task_directory / "train.json", directory, start, {"MODEL.ONCE.LINEAR_HEAD.SCORE_FLOOR": 0.0})
    if method in BASELINE_CONFIGS:
        cfg.merge_from_file(model_zoo.get_config_file(f"baselines/{BASELINE_CONFIGS[method]}"))
    return cfg


@pytest.fixture(scope="module")
def run_directories(task_directory, tmp_path_factory):
    directories = {method: tmp_path_factory.mktemp(method) for method in ("fine-tuning", "enroll", *BASELINE_CONFIGS)}
    train(make_tiny_config(task_directory / "train.json", directories["fine-tuning"], changes={"SOLVER.MAX_ITER": 30}))
    for method in ("enroll", *BASELINE_CONFIGS):
        train(make_method_config(method, task_directory, directories["fine-tuning"], directories[method]))
    return directories


def make_learner(method, run_directories):
    cfg = model_zoo.get_trained_config(run_directories[method])
    return (
        Learner(cfg)
        if method == "enroll"
        else BASELINES[method](cfg, TuningOptions(steps=3, learning_rate=1e-2, batch_size=3))
    )


@pytest.mark.parametrize("method", ["enroll", *BASELINES])
@pytest.mark.slow
def test_batch_protocol_adds_classes_and_only_enrollment_keeps_base_codes(method, run_directories, benchmark):
    learner = make_learner(method, run_directories)
    before = deepcopy(learner.model.state_dict())
    (run,) = run_batch_protocol(learner, benchmark)
    assert list(run.result.compute_group_means(run.added, run.seen)) == (
        ["novel"] if method == "maml" else ["novel", "base", "all"]
    )
    torch.testing.assert_close(learner.model.state_dict(), before, atol=0, rtol=0)

    old_codes = dict(get_codes(learner.classes))
    learner.add_classes(benchmark.supports[4, 0], seed=0)
    codes, after = get_codes(learner.classes), learner.model.state_dict()
    assert not codes["crate"].equal(codes["cone"])
    is_backbone_unchanged = all(value.equal(after[key]) for key, value in before.items() if key.startswith("backbone."))
    assert is_backbone_unchanged == (method == "enroll")
    assert all(code.equal(codes[name]) == (method == "enroll") for name, code in old_codes.items())


@pytest.mark.parametrize("method", ["enroll", "fine-tuning", "feature-reweight"])
@pytest.mark.slow
def test_sequential_and_joint_protocols_report_all_groups(method, run_directories, benchmark):
    learner = make_learner(method, run_directories)
    steps = list(run_sequential_protocol(learner, benchmark, evaluation_period=1))
    assert [sorted(run.result.by_class) for run in steps] == [["ball"], ["ball", "crate"], ["ball", "cone", "crate"]]
    if method == "enroll":
        assert str(steps[-1].result) == str(next(run_batch_protocol(learner, benchmark)).result)
        assert len({str(run.result.by_class["ball"]) for run in steps}) == 1
    (joint,) = run_joint_protocol(learner, benchmark, steps=2)
    assert list(joint.result.compute_group_means(joint.added, joint.seen)) == ["novel", "base", "all"]


@pytest.mark.slow
def test_joint_protocol_guided_model_extends_feature_cache(task_directory, benchmark, tmp_path):
    cfg = model_zoo.get_config("once_dinov2_s_base60", trained=True)
    cfg.merge_from_list(
        ["DATASETS.TRAIN", (register_label_file(task_directory / "train.json"),), "SOLVER.IMS_PER_BATCH", 2]
    )
    cfg.merge_from_list(["INPUT.VIEWS", [[168, 224, 1.0]], "DATALOADER.FEATURE_CACHE_DIR", str(tmp_path)])
    (run,) = run_joint_protocol(Learner(cfg), benchmark, steps=2)
    assert run.result.compute_group_means(run.added, run.seen)["novel"]["AP50"] > 50
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
def test_maml_gradient_equals_query_gradient_at_adapted_weights(task_directory, run_directories, tmp_path):
    cfg = make_method_config("maml", task_directory, run_directories["fine-tuning"], tmp_path)
    cfg.VIS_PERIOD, cfg.MODEL.ONCE.EXTRA.MAML_INNER_STEPS, cfg.MODEL.ONCE.EXTRA.MAML_INNER_RATE = 0, 1, 0.01
    trainer = OnceTrainer(cfg)
    trainer.resume_or_load(False)
    model, task = trainer.model, trainer.data_loader[0]
    reference = deepcopy(model)
    model([task])["loss_adapted"].backward()

    reference.learned_codes = LearnedCodes(names=["new"], codes=model.learned_codes.shared.detach()[None])
    reference.learned_codes.shared.requires_grad_(False)
    fine_tune_model(reference, [[_make_labeled_image(*example, 0) for example in task["support"][0]]], 0.01)
    reference.learned_codes.shared.requires_grad_(True)
    sum(reference(task["queries"]).values()).backward()
    for name in ("learned_codes.shared", "backbone.decoder.0.0.weight"):
        assert model.get_parameter(name).grad.any()
        torch.testing.assert_close(model.get_parameter(name).grad, reference.get_parameter(name).grad)
    assert not model.backbone.decoder[0][0].weight.equal(reference.backbone.decoder[0][0].weight)


@pytest.mark.parametrize("method", BASELINES)
@pytest.mark.slow
def test_baseline_incompatible_model_raises(method, run_directories):
    model = "once_dinov2_s" if method == "fine-tuning" else run_directories["enroll"]
    with pytest.raises(ModelError, match="need"):
        BASELINES[method](model_zoo.get_trained_config(model), TuningOptions())


def test_benchmark_support_overlapping_test_raises(tmp_path):
    write_coco(tmp_path / "test.json", [0, 1])
    write_coco(tmp_path / "support_1shot_seed0.json", [1])
    register_task(str(tmp_path), tmp_path)
    with pytest.raises(LabelError, match="are test images"):
        Benchmark(str(tmp_path), [1], [0])


def test_write_report_gives_mean_and_deviation_and_escapes_names(tmp_path):
    def make_run(seed, added, **aps):
        return Run(5, seed, added, [], EvaluationResult({name: dict.fromkeys(METRICS, ap) for name, ap in aps.items()}))

    special_name = "a|<b>$_$"
    write_report(tmp_path, "../$5_$", [make_run(0, [], old=9.0)], {})
    table = write_report(
        tmp_path,
        "ours",
        [make_run(seed, [special_name], old=10.0, **{special_name: ap}) for seed, ap in [(0, 2), (1, 4)]],
        {},
    )
    cells = [cell.strip() for cell in table.splitlines()[-1].split("|")[4:9:2]]
    assert cells == ["3.0 ± 1.4", "10.0 ± 0.0", "6.5 ± 0.7"]
    assert r"a\|\<b\>\$\_\$" in (tmp_path / "tables.md").read_text()
    assert len(table.splitlines()) == 4
    assert not (tmp_path / "figure.png").exists()
    write_report(tmp_path, "../$5_$", [make_run(0, [], old=9.0), make_run(0, ["new"], old=5.0, new=1.0)], {})
    assert len(list(tmp_path.iterdir())) == 4
    assert Image.open(tmp_path / "figure.png").size == (900, 380)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["enroll", "maml"])
def test_batch_protocol_trained_class_is_reported_as_seen(method, run_directories, tmp_path):
    write_coco(tmp_path / "test.json", [10])
    write_coco(tmp_path / "support_2shot_seed0.json", [20])
    register_task(str(tmp_path), tmp_path)
    (run,) = run_batch_protocol(make_learner(method, run_directories), Benchmark(str(tmp_path), [2], [0]))
    assert run.seen == ["ball"]
    assert "Seen AP" in write_report(tmp_path, method, [run], {})


@pytest.mark.slow
def test_run_protocol_tool_on_task_directory_writes_report(task_directory, tmp_path, monkeypatch):
    options = format_options({"--model": "linear_r50_base60", "--shots": 4, "--output": tmp_path})
    monkeypatch.setattr(sys, "argv", ["", "batch", str(task_directory), *options])
    runpy.run_path(str(TOOLS / "run_protocol.py"), run_name="__main__")
    (row,) = json.loads((tmp_path / "enroll (linear_r50_base60).results.json").read_text())["rows"]
    ap50 = row["groups"]["novel"]["AP50"]
    assert row["seeds"] == [0, 1]
    assert ap50["mean"] == statistics.fmean(ap50["by_seed"])
    assert ap50["mean"] > 90
    assert "enroll (linear_r50_base60)" in (tmp_path / "tables.md").read_text()
