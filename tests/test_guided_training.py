"""Training the guided head on cached features."""

import shutil
from functools import partial

import pytest
import torch
from detectron2.modeling import build_model
from PIL import Image

from once_d2 import Detector
from once_d2.codes.prototype import compute_object_mean
from once_d2.data import Dataset
from once_d2.legacy.training.training_set import TrainingSet
from once_d2.structures.tiles import to_tensor

from .runs import make_head_config, train
from .scenes import make_scene

make_config = partial(make_head_config, "Base-Guided")


def build_training_set(cfg):
    return TrainingSet(cfg, [Dataset.from_catalog(cfg.DATASETS.TRAIN[0])], build_model(cfg))


@pytest.mark.slow
def test_feature_cache_key_depends_on_data_backbone_and_views(labels, tmp_path):
    def get_directory(changes=(), labels=labels):
        return build_training_set(make_config(labels, tmp_path, changes)).caches[0][0].directory

    original = get_directory()
    assert get_directory(labels=shutil.copytree(labels.parent, tmp_path / "moved") / labels.name) == original
    changed = [
        get_directory({"INPUT.VIEWS": "[[168, 224, 0.9]]"}),
        get_directory({"INPUT.VIEWS": "[[168, 210, 1.0]]"}),
        get_directory({"MODEL.DINOV2.OUT_FEATURES": ["block4", "block8", "block11"]}),
        get_directory({"MODEL.PIXEL_STD": [50.0, 50.0, 50.0]}),
    ]
    Image.fromarray(make_scene(7)[0]).save(labels.parent / "1.png")
    assert len({original, get_directory(), *changed}) == 6


def test_feature_cache_after_interrupt_is_completed(labels, tmp_path):
    cfg = make_config(labels, tmp_path)
    model = build_model(cfg)
    file = build_training_set(cfg).caches[0][1].directory / "features"
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) * 3 // 4])
    cache = build_training_set(cfg).caches[0][1]
    assert file.read_bytes() == whole
    direct = model.extract_features(to_tensor(cache.view.transform(1, 240, 320).apply_image(make_scene(1)[0])))
    for name, features in cache.read(1).items():
        assert torch.cosine_similarity(features, direct[name]).min() > 0.998


@pytest.mark.parametrize("probability", [0.0, 0.8])
def test_size_weights_are_nonzero_only_if_trained_with_priors(labels, tmp_path, probability):
    weights = train(make_config(labels, tmp_path, {"MODEL.ONCE.GUIDED_HEAD.SIZE_HINT_SHARE": probability}))
    size_weights = [value for key, value in weights.items() if key.endswith(("window_stem", "_biases"))]
    assert [bool(value.any()) for value in size_weights] == [probability > 0] * 4


@pytest.mark.parametrize("count", [2, 5])
def test_base_prototypes_equal_base_class_means_padded_with_background(labels, tmp_path, count):
    train(make_config(labels, tmp_path, {"MODEL.ONCE.RIDGE.FAMILIAR_CLASSES": count, "SOLVER.MAX_ITER": 1}))
    records = Detector.load(tmp_path / "run", base_classes=True).get_class_records()
    feature_stats = Detector.load(tmp_path / "run").model.code_space
    means = [compute_object_mean(record.statistics).float() for record in records.values()]
    torch.testing.assert_close(
        feature_stats.familiar, torch.stack([*means, feature_stats.mean, feature_stats.mean])[:count]
    )
