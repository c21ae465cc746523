"""The registered datasets, on small files in the published layouts."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

from once_d2.data import Dataset, read_labels
from once_d2.data.checks import check_disjoint
from once_d2.data.datasets import builtin
from once_d2.data.datasets.builtin import COCO_BASE, COCO_NOVEL
from once_d2.data.datasets.published import VOC_CLASSES
from once_d2.errors import LabelError

from .scenes import SHAPES, write_coco

XML = "<annotation><size><width>40</width><height>30</height></size>{}</annotation>"
OBJECT = (
    "<object><name>{}</name><difficult>{}</difficult><part><name>head</name><bndbox><xmin>9</xmin></bndbox></part>"
    "<bndbox><xmin>{}</xmin><ymin>2</ymin><xmax>30.5</xmax><ymax>20</ymax></bndbox></object>"
)


@pytest.fixture
def register_builtin(monkeypatch):
    """Empties the catalogs, and returns the function that registers the built-in names under a root."""
    for catalog in (DatasetCatalog, MetadataCatalog):
        monkeypatch.setattr(catalog, "data", {})
    return builtin._register_all


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(list(path.name.encode())).integers(0, 255, (30, 40, 3), np.uint8)).save(path)


def write_coco_file(path, image_ids, names, prefix=""):
    categories = [{"id": 100 - index, "name": name} for index, name in enumerate(COCO_NOVEL + COCO_BASE)]
    ids = {category["name"]: category["id"] for category in categories}
    images = [{"id": i, "file_name": f"{prefix}{i:012}.jpg", "height": 30, "width": 40} for i in image_ids]
    annotations = [{"image_id": i, "category_id": ids[n], "bbox": [1, 2, 20, 10]} for i in image_ids for n in names]
    write_file(path, json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def count_boxes(dataset):
    return Counter(dataset.class_names[a["category_id"]] for record in dataset.records for a in record["annotations"])


@pytest.fixture
def coco_root(tmp_path):
    for directory, image_ids in {"train2017": range(1, 13), "val2017": range(13, 15)}.items():
        write_coco_file(tmp_path / f"coco/annotations/instances_{directory}.json", image_ids, ["cat", "tv", "cup"])
        for image_id in image_ids:
            write_image(tmp_path / f"coco/{directory}/{image_id:012}.jpg")
    return tmp_path


def test_coco_splits_have_60_base_and_20_novel_classes(register_builtin, coco_root):
    register_builtin(coco_root)
    full, base, novel = (Dataset.from_catalog(f"once_coco2017_train{part}") for part in ("", "_base", "_novel"))
    assert [len(dataset.class_names) for dataset in (full, base, novel)] == [80, 60, 20]
    assert (count_boxes(base), count_boxes(novel)) == ({"cup": 12}, {"cat": 12, "tv": 12})


def test_sampled_support_has_k_novel_boxes_determined_by_seed(register_builtin, coco_root):
    register_builtin(coco_root)
    first, repeated, other = (Dataset.from_catalog(f"once_coco2017_5shot_seed{seed}") for seed in (3, 3, 4))
    assert count_boxes(first) == count_boxes(other) == {"cat": 5, "tv": 5}
    assert first.records == repeated.records != other.records


def test_published_coco_support_resolves_2017_images_and_overlap_raises(register_builtin, coco_root):
    for directory, image_ids in {"": [1, 13], "seed4/": [2, 3]}.items():
        for name in COCO_NOVEL:
            path = coco_root / f"cocosplit/{directory}full_box_2shot_{name}_trainval.json"
            write_coco_file(path, image_ids, [name], "COCO_val2014_")
    write_coco_file(coco_root / "cocosplit/datasplit/5k.json", [5, 6], ["cat"], "COCO_val2014_")
    register_builtin(coco_root)
    overlapping, disjoint = (Dataset.from_catalog(f"once_cocosplit_2shot_seed{seed}") for seed in (0, 4))
    assert count_boxes(overlapping) == dict.fromkeys(COCO_NOVEL, 2)
    assert [Path(record["file_name"]).parent.name for record in overlapping.records] == ["train2017", "val2017"]
    check_disjoint(overlapping, Dataset.from_catalog("once_cocosplit_test"))
    check_disjoint(disjoint, Dataset.from_catalog("once_coco2017_test"))
    with pytest.raises(LabelError, match="1 support images .*000000000013.jpg"):
        check_disjoint(overlapping, Dataset.from_catalog("once_coco2017_test"))


def test_check_disjoint_renamed_copy_raises(tmp_path):
    test, support = write_coco(tmp_path / "a/test.json", [0]), write_coco(tmp_path / "b/support.json", [1])
    shutil.copy(tmp_path / "a/0.png", tmp_path / "b/1.png")
    with pytest.raises(LabelError, match="1.png"):
        check_disjoint(read_labels(support), read_labels(test))


def test_published_voc_support_has_k_non_difficult_boxes(register_builtin, tmp_path):
    objects = "".join(OBJECT.format(name, *rest) for name in VOC_CLASSES for rest in [(0, 1), (0, 3), (1, 5)])
    for year, image_id in [(2007, "000001"), (2012, "2008_000002")]:
        write_file(tmp_path / f"VOC{year}/Annotations/{image_id}.xml", XML.format(objects))
    write_file(tmp_path / "VOC2007/ImageSets/Main/test.txt", "\ufeff000001\r\n\r\n")
    for name in VOC_CLASSES:
        listing = "datasets/VOC2007/JPEGImages/000001.jpg\ndatasets\\VOC2012\\JPEGImages\\2008_000002.jpg\n"
        write_file(tmp_path / f"vocsplit/seed7/box_3shot_{name}_train.txt", listing)
    register_builtin(tmp_path)
    (record,) = Dataset.from_catalog("once_voc2007_test").records
    assert [(a["bbox"], a["iscrowd"]) for a in record["annotations"][1:3]] == [
        ([2, 1, 30.5, 20], 0),
        ([4, 1, 30.5, 20], 1),
    ]
    support = Dataset.from_catalog("once_vocsplit_3shot_seed7")
    assert count_boxes(support) == dict.fromkeys(VOC_CLASSES, 3)
    assert len(support.records) == 2
    assert not any(a["iscrowd"] for record in support.records for a in record["annotations"])


@pytest.mark.parametrize(
    "content",
    [
        "",
        XML[:30],
        "<annotation/>",
        XML.format(OBJECT.format(" ", 0, 1)),
        XML.format(OBJECT.format("cat", 0, "inf")),
    ],
)
def test_read_labels_invalid_voc_xml_error_names_file(tmp_path, content):
    write_file(tmp_path / "Annotations/7.xml", content)
    with pytest.raises(LabelError, match="7.xml"):
        read_labels(tmp_path / "Annotations/7.xml")


@pytest.mark.parametrize("content", [b"", b"\r\n", "000001".encode("utf-16")])
def test_read_labels_invalid_listing_error_names_file(tmp_path, content):
    write_file(tmp_path / "ImageSets/Main/test.txt", content)
    with pytest.raises(LabelError, match="test.txt"):
        read_labels(tmp_path / "ImageSets/Main/test.txt")


def test_task_directory_is_registered_and_read_lazily(register_builtin, tmp_path):
    write_file(tmp_path / "toys/test.json", "not yet JSON")
    write_coco(tmp_path / "toys/support_7shot_seed12.json", [1])
    register_builtin(tmp_path)
    write_coco(tmp_path / "toys/test.json", [0])
    for name in ("once_toys_test", "once_toys_7shot_seed12"):
        assert count_boxes(Dataset.from_catalog(name)) == dict.fromkeys(SHAPES, 2)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("once_coco_train_base", "coco/train.json"),
        ("once_coco2017_10shot_seed0", "coco/annotations/instances_train2017.json"),
        ("once_cocosplit_1shot_seed2", "cocosplit/seed2/full_box_1shot_person_trainval.json"),
        ("once_voc2007_test", "VOC2007/ImageSets/Main/test.txt"),
        ("once_vocsplit_5shot_seed0", "vocsplit/box_5shot_aeroplane_train.txt"),
        ("once_voc_5shot_seed1", "voc/support_5shot_seed1.json"),
    ],
)
def test_catalog_missing_file_error_names_path(register_builtin, tmp_path, name, path):
    register_builtin(tmp_path)
    with pytest.raises(FileNotFoundError, match=f"needs {tmp_path / path}. Put it there"):
        DatasetCatalog.get(name)


def test_shapes_training_split_has_no_novel_class():
    train, support = (count_boxes(Dataset.from_catalog(f"once_shapes_{split}")) for split in ("train", "10shot_seed0"))
    assert len(train) == 30
    assert list(support.values()) == [10] * 6
    assert not set(train) & set(support)
