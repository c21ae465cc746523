"""The batches of both stages."""

from itertools import chain

import numpy as np
import pytest
import torch
from detectron2.utils import comm
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from once_d2 import model_zoo
from once_d2.data import Dataset, read_labels
from once_d2.data.dataset import get_boxes_and_classes
from once_d2.data.transforms.augmentation import TrainMapper
from once_d2.data.transforms.input_mapper import InputMapper
from once_d2.engine.loaders.base import LoaderOptions
from once_d2.engine.loaders.episodes import Episodes, TaskSampler
from once_d2.engine.loaders.images import Images
from once_d2.errors import LabelError

from .scenes import write_coco


@pytest.fixture(scope="module")
def shapes():
    return Dataset.from_catalog("once_shapes_train_base")


@pytest.fixture(scope="module")
def sampler(shapes):
    return TaskSampler(shapes.with_records(shapes.records[:200]), classes=3, shots=[5], queries_per_class=2)


def build_episodes(sampler, options):
    cfg = model_zoo.get_config("quick/once_stage2")
    return Episodes(
        options=options, sampler=sampler, query_mapper=TrainMapper(cfg), support_mapper=InputMapper(cfg, 32)
    )


def get_query_bytes(batch):
    return [b"".join(q["image"].numpy().tobytes() for q in task["queries"]) for task in batch]


@given(seed=st.integers(0, 10_000))
def test_sample_task_has_3_classes_5_shots_and_disjoint_queries(sampler, seed):
    task = sampler.sample_task(np.random.default_rng(seed))
    assert len(set(task.classes)) == 3
    assert len(task.queries) == 6
    for label, examples in zip(task.classes, task.support, strict=True):
        assert len({id(example) for example in examples}) == 5
        for example in examples:
            boxes, classes = get_boxes_and_classes(example.record)
            assert example.box.tolist() in boxes[classes == label].tolist()
    assert all(label in get_boxes_and_classes(record)[1] for label, record in task.queries)
    assert not {e.record["file_name"] for e in chain(*task.support)} & {r["file_name"] for _, r in task.queries}


def test_task_sampler_with_duplicated_image_raises(tmp_path):
    one = read_labels(write_coco(tmp_path / "labels.json", [0]))
    with pytest.raises(LabelError, match="two images"):
        TaskSampler(Dataset.concatenate([one, one]), classes=3, shots=[1], queries_per_class=1)


def test_episodes_depend_only_on_seed_iteration_and_rank(sampler, monkeypatch):
    whole = [
        get_query_bytes(batch) for batch in build_episodes(sampler, LoaderOptions(seed=1, batch_size=4, max_iter=3))
    ]
    assert len(set(chain(*whole))) == 12
    assert get_query_bytes(next(iter(build_episodes(sampler, LoaderOptions(2, 4, 3))))) != whole[0]

    np.random.seed(5)
    torch.manual_seed(5)
    monkeypatch.setattr(comm, "get_world_size", lambda: 2)
    monkeypatch.setattr(comm, "get_rank", lambda: 1)
    later = build_episodes(sampler, LoaderOptions(1, 4, 3, num_workers=2))
    later.start_iter = 1
    assert [get_query_bytes(batch) for batch in later] == [batch[1::2] for batch in whole[1:]]


def test_stage_two_config_has_32_tasks_of_3_classes_and_5_shots():
    cfg = model_zoo.get_config("once_stage2")
    assert (cfg.SOLVER.IMS_PER_BATCH, cfg.DATALOADER.EPISODES.CLASSES, cfg.DATALOADER.EPISODES.SHOTS) == (32, 3, [5])


def test_images_loader_yields_each_image_once_per_epoch(shapes):
    loader = Images(
        options=LoaderOptions(0, 5, 4), dataset=shapes.with_records(shapes.records[:10]), mapper=lambda r, *_: r
    )
    observed = [record["image_id"] for batch in loader for record in batch]
    assert sorted(observed[:10]) == sorted(observed[10:]) == list(range(10))
    assert observed[:10] != observed[10:]


@pytest.fixture(scope="module")
def white_patch(tmp_path_factory):
    path = tmp_path_factory.mktemp("patch") / "patch.png"
    image = np.zeros((240, 320, 3), np.uint8)
    image[60:140, 90:150] = 255
    Image.fromarray(image).save(path)
    annotation = {"bbox": [90, 60, 150, 140], "bbox_mode": 0, "category_id": 0}
    return {"file_name": str(path), "height": 240, "width": 320, "annotations": [annotation]}


@given(seed=st.integers(0, 10_000), fractions=st.sampled_from([(), (0.25, 0.8)]))
def test_train_mapper_keeps_boxes_on_objects(white_patch, seed, fractions):
    mapper = TrainMapper(size=128, scales=(0.6, 1.3), object_fractions=fractions, color=0.4)
    mapped = mapper(white_patch, np.random.default_rng(seed))
    gray = mapped["image"].float().mean(0)
    rows, columns = (gray > (gray.min() + gray.max()) / 2).nonzero().T
    outline = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
    torch.testing.assert_close(mapped["instances"].gt_boxes.tensor, outline[None], atol=1, rtol=0)
