"""The paper's keypoint experiment, on generated files in DeepFashion2's format."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image, ImageDraw

from once_d2 import model_zoo
from once_d2.config import load_config
from once_d2.data import Dataset
from once_d2.data.dataset import get_boxes_and_classes, load_record_image
from once_d2.data.datasets import builtin
from once_d2.engine.loaders.episodes import TaskSampler
from once_d2.errors import LabelError
from once_d2.protocols import KeypointBenchmark

from .runs import TOOLS, format_options, load_final_weights, make_tiny_settings, train

KEYPOINT_COUNTS = [25, 33, 31, 39, 15, 15, 10, 14, 8, 29, 37, 19, 19]
AT_CHANCE_LEVEL = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="With keypoints as classes, the guided head is at chance level."
)


@pytest.fixture
def deepfashion2(tmp_path, monkeypatch):
    """Rings of dots in many colors. The first of each is red."""
    rng = np.random.default_rng(0)
    for split, copies in {"train": 3, "validation": 1}.items():
        for directory in ("image", "annos"):
            (tmp_path / "deepfashion2" / split / directory).mkdir(parents=True)
        for index, (category, count) in enumerate(list(enumerate(KEYPOINT_COUNTS, 1)) * copies):
            image = Image.fromarray(rng.integers(100, 140, (100, 140, 3), np.uint8))
            center, angles = rng.uniform([50, 45], [90, 55]), 2 * np.pi * np.arange(count) / count
            keypoints = center + 38 * np.c_[np.cos(angles), np.sin(angles)]
            for keypoint_index, keypoint in enumerate(keypoints):
                ImageDraw.Draw(image).ellipse(
                    [*(keypoint - 3), *(keypoint + 3)], f"hsl({keypoint_index * 137 % 360}, 100%, 50%)"
                )
            values = np.c_[keypoints, [2, 1] + [2] * (count - 2)].flatten().tolist()
            item = {"category_id": category, "bounding_box": [*(center - 40), *(center + 40)], "landmarks": values}
            unlabeled = item | {"bounding_box": [0, 0, 20, 20], "landmarks": [0] * 3 * count}
            image.save(tmp_path / f"deepfashion2/{split}/image/{index:06}.jpg", quality=95)
            content = {"source": "shop", "pair_id": 1, "item1": item, "item2": unlabeled}
            (tmp_path / f"deepfashion2/{split}/annos/{index:06}.json").write_text(json.dumps(content))
    for catalog in (DatasetCatalog, MetadataCatalog):
        monkeypatch.setattr(catalog, "data", {})
    builtin._register_all(tmp_path)
    return tmp_path / "deepfashion2"


@pytest.fixture
def run_protocol(deepfashion2, tmp_path, monkeypatch):
    def run_tool(model, method, draws):
        options = {"--model": model, "--method": method, "--draws": draws, "--shots": 1, "--tuning-steps": 2}
        monkeypatch.setattr(
            sys, "argv", ["", "landmarks", "deepfashion2", *format_options(options | {"--output": tmp_path})]
        )
        runpy.run_path(str(TOOLS / "run_protocol.py"), run_name="__main__")
        return json.loads((tmp_path / f"{method} ({model.name}).json").read_text())["by_shots"]["1"]

    return run_tool


def test_deepfashion2_split_has_153_95_46_centered_keypoint_classes(deepfashion2):
    parts = [Dataset.from_catalog(f"once_deepfashion2_train_{group}_points") for group in ("base", "val", "novel")]
    assert [len(part.class_names) for part in parts] == [153, 95, 46]
    groups = [{category["group"] for category in part.categories.values()} for part in parts]
    assert [len(each) for each in groups] == [8, 3, 2]
    assert len(set.union(*groups)) == 13
    for record in parts[2].records:
        x, y = get_boxes_and_classes(record)[0][0].reshape(2, 2).mean(0).astype(int)
        red, green, _ = load_record_image(record)[y, x].tolist()
        assert red > green + 80
    categories = Dataset.from_catalog("once_deepfashion2_test").categories.values()
    assert [len(category["sigmas"]) for category in categories] == KEYPOINT_COUNTS


def test_task_sampler_episode_has_five_keypoints_of_one_category(deepfashion2):
    dataset = Dataset.from_catalog("once_deepfashion2_train_base_points")
    sampler, rng = TaskSampler(dataset, classes=5, shots=[1], queries_per_class=1), np.random.default_rng(0)
    tasks = [[dataset.class_names[label] for label in sampler.sample_task(rng).classes] for _ in range(30)]
    groups = [{dataset.categories[name]["group"] for name in task} for task in tasks]
    assert all(len(set(task)) == 5 for task in tasks)
    assert {len(each) for each in groups} == {1}
    assert len(set.union(*groups)) > 5


def test_deepfashion2_invalid_file_error_names_file(deepfashion2):
    (deepfashion2 / "train/annos/000003.json").write_text('{"item1": {"category_id": 14}}')
    with pytest.raises(LabelError, match="000003.json"):
        DatasetCatalog.get("once_deepfashion2_train_base")


@pytest.mark.slow
def test_keypoint_protocol_after_both_stages_reports_metrics_per_support_set(run_protocol, tmp_path):
    overrides = {"MODEL.RESNET_DECONV.NAME": "resnet18.a1_in1k", "MODEL.RESNET_DECONV.FREEZE_ENCODER": True}
    overrides["MODEL.ONCE.LEARNED.CLASSES"] = Dataset.from_catalog("once_deepfashion2_train_base_points").class_names
    overrides |= {"DATALOADER.NUM_WORKERS": 0, "SOLVER.IMS_PER_BATCH": 2}
    for stage, start in [(1, None), (2, tmp_path / "1")]:
        settings = make_tiny_settings(
            tmp_path / str(stage), start, overrides | {"SOLVER.EARLY_STOPPING.PERIOD": 3 * (stage - 1)}
        )
        train(load_config(model_zoo.get_config_file(f"landmarks/deepfashion2_stage{stage}"), format_options(settings)))
    first, second = (load_final_weights(tmp_path / stage) for stage in "12")
    changed_keys = {key for key in second if key not in first or not first[key].equal(second[key])}
    assert any(key.startswith("code_source.") for key in changed_keys)  # The generator.
    assert not any(key.startswith("backbone.") for key in changed_keys)
    assert "held_out/AP" in (tmp_path / "2/metrics.json").read_text()

    for method, draws in {"enroll": 3, "fine-tuning": 1}.items():
        results = run_protocol(tmp_path / "2", method, draws)
        assert len(results) == draws
        assert all(list(each) == ["PCK", "AP", "AP50", "AR", "AR50"] for each in results)
        assert all(0 <= value <= 100 for each in results for value in each.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "draws", "min_pck"),
    [("linear_r50_base60", 2, 80), pytest.param("once_dinov2_s", 1, 40, marks=AT_CHANCE_LEVEL)],
)
def test_keypoint_protocol_shipped_model_reaches_pck_floor(run_protocol, model, draws, min_pck):
    pcks = [metrics["PCK"] for metrics in run_protocol(Path(model), "enroll", draws)]
    assert len(pcks) == draws
    assert min(pcks) > min_pck  # A random position on the ring would score 13.


def test_keypoint_protocol_trained_keypoint_class_raises(deepfashion2):
    benchmark = KeypointBenchmark("deepfashion2")
    learner = SimpleNamespace(trained_classes={benchmark.pool.class_names[0]})
    with pytest.raises(LabelError, match="trained on 1 of the novel keypoints"):
        next(benchmark.run(learner, 1, 1))
