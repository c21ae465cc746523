"""Training the exemplar head on groups of views."""

from functools import partial

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from hypothesis import given, settings
from hypothesis import strategies as st

from once_d2 import Detector, model_zoo
from once_d2.data import Dataset
from once_d2.data.datasets.domains import read_domains
from once_d2.data.transforms import domain_views
from once_d2.engine.loaders.domain_episodes import DomainEpisodes
from once_d2.engine.loaders.initialization import copy_matching_weights
from once_d2.errors import ModelError

from .runs import DEFAULT_MODEL, GUIDED_MODEL, make_head_config, train
from .scenes import SHAPES, edit_json, write_coco

make_config = partial(make_head_config, "Base-DINOv2")


@pytest.fixture(scope="module")
def loader(train_labels, tmp_path_factory):
    changes = {"DATALOADER.EPISODES.VIEWS_PER_GROUP": "8", "DATALOADER.EPISODES.VIEW_CELLS": "16"}
    cfg = make_config(train_labels, tmp_path_factory.mktemp("loader"), changes)
    return DomainEpisodes(cfg, [Dataset.from_catalog(cfg.DATASETS.TRAIN[0])], build_model(cfg))


def get_center_color(group, view, box):
    """The index in SHAPES of the shape at the center of a box in cells: red, blue with gold lines, or green."""
    x, y = (14 * (box[:2] + box[2:]) / 2).long().tolist()
    red, green, blue = group["views"][view, y, x].tolist()
    return 0 if red > 2 * green + 40 else 2 if green > 2 * red + 40 else 1


def test_domain_episodes_pair_has_examples_and_targets_of_one_class(loader, monkeypatch):
    monkeypatch.setattr(domain_views, "_MERGE_ALL_PROB", 0)
    agreements = []
    for group in map(loader.__getitem__, range(30)):
        for view, class_index in torch.cartesian_prod(torch.arange(8), torch.arange(2)).tolist():
            example = divmod(group["example_indices"][view, class_index, 0].item(), group["example_boxes"].shape[1])
            expected = get_center_color(group, example[0], group["example_boxes"][example])
            targets = group["targets"][view, class_index][~group["is_ignored"][view, class_index]]
            agreements += [get_center_color(group, view, box) == expected for box in targets[targets[:, 2] > 0]]
    # Merged classes and truncated boxes account for the rest. Unrelated examples would agree a third of the time.
    assert len(agreements) > 300
    assert sum(agreements) / len(agreements) > 0.85


def test_view_sampler_merging_all_classes_gives_one_label(loader, monkeypatch):
    def count_labels(probability):
        monkeypatch.setattr(domain_views, "_MERGE_ALL_PROB", probability)
        sampler = domain_views.ViewSampler(loader.domains[0], np.random.default_rng(0), 16, 14)
        return len({label for _ in range(8) for label in sampler.sample_view(False).classes.tolist()})

    assert count_labels(1) == 1 < count_labels(0)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_domain_episodes_group_is_deterministic_and_has_positives(loader, position):
    group = loader[position]
    torch.testing.assert_close(loader[position], group, atol=0, rtol=0)
    assert (group["labels"][..., 0] == 1).all()
    assert 0 <= group["targets"].min() <= group["targets"].max() <= 16
    assert group["example_indices"].max() < group["example_boxes"].shape[:2].numel()


def test_read_domains_separates_classes_and_can_exclude_voc(tmp_path):
    write_coco(tmp_path / "first/train.json", [0])
    edit_json(write_coco(tmp_path / "second/train.json", [1]), lambda coco: coco.update(info={"has_voc_classes": True}))
    dataset = read_domains(tmp_path)
    assert dataset.class_names == [f"{domain}/{name}" for domain in ("first", "second") for name in SHAPES]
    assert [{each["category_id"] for each in record["annotations"]} for record in dataset.records] == [
        {0, 1, 2},
        {3, 4, 5},
    ]
    assert [record["domain"] for record in read_domains(tmp_path, with_voc_classes=False).records] == ["first"]


def test_train_with_initial_weights_copies_head_but_not_base_classes(labels, tmp_path):
    key, changes = "MODEL.ONCE.EXEMPLAR_HEAD.INITIAL_WEIGHTS", {"SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 0.0}
    weights = train(make_config(labels, tmp_path, changes | {key: model_zoo.get_checkpoint_url(DEFAULT_MODEL)}))
    expected = model_zoo.get(DEFAULT_MODEL, trained=True, device="cpu").head.state_dict(prefix="head.")
    torch.testing.assert_close({name: weights[name] for name in expected}, dict(expected), atol=0, rtol=0)
    assert Detector.load(tmp_path / "run", base_classes=True).class_names == list(SHAPES)
    with pytest.raises(ModelError, match="no tensor of an ExemplarHead"):
        train(make_config(labels, tmp_path, changes | {key: model_zoo.get_checkpoint_url("once_r18_base60")}))


def test_copy_matching_weights_from_guided_model_sets_localization_networks(guided_detector):
    model, guided = model_zoo.get(DEFAULT_MODEL, device="cpu"), guided_detector.model.head
    copy_matching_weights(model, model_zoo.get_checkpoint_url(GUIDED_MODEL))
    network = model.head.proposal_network
    actual = (model.head.image_encoder.cell_encoder, network.locator, network.refiner)
    for copied, original in zip(actual, (guided.image_cues, guided.locator, guided.refiner), strict=True):
        torch.testing.assert_close(copied.state_dict(), original.state_dict(), atol=0, rtol=0, check_device=False)
