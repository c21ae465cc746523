"""The article's linear system: its model, its pre-training and its solvers."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import lstsq
from scipy.optimize import minimize

from once_d2 import Detector, model_zoo
from once_d2.codes import build_code_source
from once_d2.codes.descent import fit_classifier, sample_gaussian
from once_d2.codes.filters import GRID_LAYOUT
from once_d2.codes.linear.ridge import NEGATIVE_LOGIT, POSITIVE_LOGIT
from once_d2.codes.moments import Moments
from once_d2.config import load_config
from once_d2.data import read_labels
from once_d2.data.transforms.input_mapper import InputMapper
from once_d2.engine.trainer import OnceTrainer
from once_d2.errors import LabelError, ModelError
from once_d2.modeling.heads.grid import boxes as coding

from .runs import format_options, register_label_file, train
from .scenes import edit_json, make_examples, make_scene, write_coco

SMALL = {
    "MODEL.DEVICE": "cpu",
    "MODEL.LEVELS_NECK.NAME": "mobilenetv3_small_100.lamb_in1k",
    "MODEL.LEVELS_NECK.NECK_DIM": 16,
    "INPUT.AUGMENT.SIZE": 96,
    "INPUT.CELLS_TEST": "(48, 48)",
    "DATASETS.TEST": "()",
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 3,
    "SOLVER.WARMUP_ITERS": 0,
}


def make_config(labels, directory, name="linear_r50_base60", changes=()):
    settings = SMALL | {"DATASETS.TRAIN": (register_label_file(labels),), "OUTPUT_DIR": directory} | dict(changes)
    return load_config(model_zoo.get_config_file(name), format_options(settings))


get_config = cache(model_zoo.get_config)


def build_source(name, **keys):
    cfg = get_config("linear_r50_base60").clone()
    cfg.MODEL.ONCE.LINEAR_FIT.update(keys)
    return build_code_source(cfg, name, code_layout=GRID_LAYOUT)


def compute_moments(rows):
    rows = torch.tensor(rows)
    return Moments(torch.tensor(len(rows)), rows.mean(0), (rows - rows.mean(0)) / len(rows) ** 0.5)


def append_ones(rows):
    return np.c_[rows, np.ones(len(rows))]


def solve_penalized_least_squares(rows, targets, weights, penalty, prior):
    """By SciPy, on the rows themselves. The penalty is one more row for each weight but the bias."""
    roots, penalty_rows = np.sqrt(weights)[:, None], penalty**0.5 * np.eye(prior.shape[1])[:-1]
    return lstsq(np.r_[roots * append_ones(rows), penalty_rows], np.r_[roots * targets, penalty_rows @ prior.T])[0].T


@given(st.integers(0, 1000), st.integers(1, 20), st.floats(1, 200), st.floats(0.01, 10))
def test_ridge_class_filter_matches_scipy_lstsq(seed, count, weight, penalty):
    rng = np.random.default_rng(seed)
    positives, negatives, prior = rng.normal(1, 1, (count, 9)), rng.normal(0, 2, (40, 9)), rng.normal(size=(1, 10))
    ridge = build_source("ridge", NEGATIVE_WEIGHT=weight, CLASS_PENALTY=penalty)
    parameters = ridge.fit_class_filter(compute_moments(positives), compute_moments(negatives), torch.tensor(prior[0]))
    targets = np.repeat([POSITIVE_LOGIT, NEGATIVE_LOGIT], [count, 40])[:, None]
    weights = np.repeat([1 / count, weight / 40], [count, 40])
    strength = weight * penalty * negatives.var(0).mean()
    expected = solve_penalized_least_squares(np.r_[positives, negatives], targets, weights, strength, prior)
    np.testing.assert_allclose(parameters, expected[0], atol=1e-8)


@given(st.integers(0, 1000), st.integers(1, 20), st.floats(0.01, 10))
def test_ridge_box_filters_match_scipy_lstsq(seed, count, penalty):
    rng = np.random.default_rng(seed)
    features, targets, prior = rng.normal(size=(count, 6)), rng.normal(size=(count, 4)), rng.normal(size=(4, 7))
    pairs, variance = compute_moments(np.c_[features, targets]), torch.tensor(0.5).double()
    parameters = build_source("ridge", BOX_PENALTY=penalty).fit_box_filters(pairs, variance, torch.tensor(prior))
    expected = solve_penalized_least_squares(features, targets, np.full(count, 1 / count), 0.5 * penalty, prior)
    np.testing.assert_allclose(parameters, expected, atol=1e-8)


def test_fit_classifier_approaches_minimum_cross_entropy():
    rng = np.random.default_rng(0)
    positives, negatives = compute_moments(rng.normal(0.7, 1, (50, 5))), compute_moments(rng.normal(0, 1, (50, 5)))
    positive_rows, negative_rows = (append_ones(cells) for cells in sample_gaussian(positives, negatives).unbind(1))

    def compute_loss(code):
        return (np.logaddexp(0, -positive_rows @ code) + 3 * np.logaddexp(0, negative_rows @ code)).mean()

    fitted = fit_classifier(torch.zeros(6), positives, negatives, negative_weight=3, steps=200, learning_rate=0.3)
    assert compute_loss(fitted.numpy()) < 1.01 * minimize(compute_loss, np.zeros(6)).fun


@given(st.integers(0, 1000))
def test_prototype_filter_ranks_unit_cells_by_distance(seed):
    cells = torch.nn.functional.normalize(torch.tensor(np.random.default_rng(seed).normal(size=(30, 8))))
    code = build_source("prototype").fit_class_filter(
        compute_moments(cells[:1].numpy()), compute_moments(cells.numpy()), torch.zeros(9)
    )
    assert (cells @ code[:-1]).argsort(descending=True).equal((cells - cells[0]).norm(dim=1).argsort())


@given(st.integers(0, 1000))
def test_box_coding_round_trip_restores_boxes(seed):
    rng = np.random.default_rng(seed)
    centers, sizes = torch.tensor(rng.uniform(0, 50, (9, 2))), torch.tensor(rng.uniform(0.3, 39, (9, 2)))
    boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], 1)
    points = centers + torch.tensor(rng.uniform(-3.9, 3.9, (9, 2)))
    torch.testing.assert_close(coding.decode(coding.encode_logits(boxes, points).sigmoid(), points), boxes)


@given(st.integers(0, 5), st.integers(0, 1000))
def test_input_mapper_keeps_boxes_on_objects_in_every_view(view, seed):
    x0, y0, width, height = np.random.default_rng(seed).integers(20, 90, 4)
    image = np.zeros((200, 300, 3), np.uint8)
    image[y0 : y0 + height, x0 : x0 + width] = 200
    mapper = InputMapper(stride=16, pixels_per_cell=16, min_cells=200, max_cells=200, views=6)
    pixels, (boxes,) = mapper.map_with_boxes(image, [np.array([[x0, y0, x0 + width, y0 + height]])], view)
    bright = (pixels[0] > pixels.max() / 2).nonzero().flip(1)
    torch.testing.assert_close(boxes[0], torch.cat([bright.amin(0), bright.amax(0) + 1]).float(), atol=1, rtol=0)


@pytest.mark.slow
def test_prior_is_highest_scoring_base_class():
    cfg = model_zoo.get_config("linear_r50_base60", trained=True)
    cfg.MODEL.ONCE.LINEAR_FIT.update(CLASS_PENALTY=1e9, FIT_BOXES=False)
    detector = Detector(cfg)
    detector.enroll("ball", make_examples("ball"))
    feature_stats, ball = detector.model.code_space, detector.get_snapshot().classes["ball"]
    logits = feature_stats.base_class_codes[:, 0, :256] @ ball.record.statistics["centre_mean"][:256]
    nearest = feature_stats.base_class_codes[(logits + feature_stats.base_class_codes[:, 0, -1]).argmax()]
    assert torch.cosine_similarity(ball.code[0, :256], nearest[0, :256], 0) > 0.9999
    assert ball.code[1:].equal(nearest[1:])


def test_train_mobilenet_is_frozen_in_phase_one_and_trained_in_phase_two(train_labels, tmp_path):
    first = train(make_config(train_labels, tmp_path / "one"))
    assert not any("trunk" in key for key in first)
    start = {"MODEL.WEIGHTS": tmp_path / "one/model_final.safetensors"}
    cfg = make_config(train_labels, tmp_path / "two", "linear_r50_base60_phase2", start)
    second, imagenet = train(cfg), build_model(cfg).state_dict()
    stem = next(key for key in second if key.endswith("conv_stem.weight"))
    assert not second[stem].equal(imagenet[stem])
    assert second["backbone.semantic_axes"].equal(first["backbone.semantic_axes"])

    detector = Detector.load(tmp_path / "two")
    detector.enroll("new", make_examples("ball"))
    assert len(detector.detect(make_scene(0)[0], threshold=0.0))
    cells = detector.model.extract_features(detector.predictor.mapper(make_scene(0)[0])["image"])["cells"]
    torch.testing.assert_close(cells[:, :256].norm(dim=1), torch.ones(1, 6, 8))


def test_build_model_without_required_strides_raises(train_labels, tmp_path):
    with pytest.raises(ModelError, match="strides"):
        build_model(make_config(train_labels, tmp_path, changes={"MODEL.LEVELS_NECK.NAME": "vit_tiny_patch16_224"}))


def test_balanced_loader_samples_rare_and_common_labels_equally(tmp_path):
    def make_rare(coco):
        coco["annotations"] = [a for a in coco["annotations"] if a["category_id"] == (7 if a["image_id"] else 0)]
        coco["images"][1]["concepts"] = ["night"]

    labels = edit_json(write_coco(tmp_path / "labels.json", range(12)), make_rare)
    loader = OnceTrainer(make_config(labels, tmp_path)).data_loader
    sampled = [loader[position] for position in range(60)]
    assert Counter(1 in image["instances"].gt_classes for image in sampled)[True] == 20
    assert 20 <= sum(image["concepts"] == {"night": 1.0} for image in sampled) < 28


def test_concept_loss_trains_only_class_features(train_labels, tmp_path):
    model = build_model(make_config(train_labels, tmp_path, changes={"MODEL.ONCE.LEARNED.CONCEPTS": ["night"]}))
    image = OnceTrainer(make_config(train_labels, tmp_path)).data_loader[0]

    def compute_gradients(concepts):
        cells = torch.ones(1, 2, 2, 320, requires_grad=True)
        loss = model.concept_branch(cells, [image | {"concepts": concepts}])
        return torch.autograd.grad(loss, [cells, model.concept_branch.predictor.bias])

    (cells, night), (_, day), (_, unknown) = map(compute_gradients, [{"night": 1.0}, {}, None])
    assert cells[..., :256].all()
    assert not cells[..., 256:].any()
    assert night[-1] < unknown[-1] == 0 < day[-1]


@pytest.mark.parametrize("concepts", ["night", {"night": 2}, {"night": "yes"}, [["night"]]])
def test_read_labels_with_invalid_concepts_raises(labels, concepts):
    with pytest.raises(LabelError, match="labels.json"):
        read_labels(edit_json(labels, lambda coco: coco["images"][0].update(concepts=concepts)))
