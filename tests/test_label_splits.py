"""Enrollment and evaluation get different images, in every format and layout."""

import shutil

import pytest

from once_d2.data import read_labels
from once_d2.data.catalog import read_available_datasets
from once_d2.engine.trainer import OnceTrainer, _read_test_data
from once_d2.errors import LabelError

from .label_files import BOX, IMAGE, VOC_XML, YOLO_ROW, build_coco, build_labelme, list_objects, list_stems, write_tree
from .runs import make_tiny_config, register_label_file, run_once
from .scenes import write_coco


def build_files(image, label, content, directories=("train", "valid")):
    """The image a for training and b for evaluation. The patterns take the split's directory and the stem."""
    return {
        pattern.format(split=split, stem=stem): value
        for split, stem in zip(directories, "ab", strict=True)
        for pattern, value in [(image, IMAGE), (label, content(stem) if callable(content) else content)]
    }


VOC = build_files("JPEGImages/{stem}.png", "Annotations/{stem}.xml", VOC_XML)
VOC_SPLITS = VOC | {"ImageSets/Main/trainval.txt": "a", "ImageSets/Main/test.txt": "b"}
YOLO = build_files("images/{split}/{stem}.png", "labels/{split}/{stem}.txt", YOLO_ROW)
FLAT_YOLO = build_files("images/{stem}.png", "labels/{stem}.txt", YOLO_ROW)
ROBOFLOW_YOLO = build_files("{split}/images/{stem}.png", "{split}/labels/{stem}.txt", YOLO_ROW)
DESCRIPTION = "names: [cat]\ntrain: images/train\n{}: images/valid"
CVAT_IMAGE = '<image name="{}.png" subset="{}"><box label="cat" xtl="80" ytl="40" xbr="120" ybr="60"/></image>'
CSV_HEADER, CSV_ROW = "filename,class,xmin,ymin,xmax,ymax,split\n", "{}.png,cat,80,40,120,60,{}\n"
LAYOUTS = {
    "voc trainval": VOC_SPLITS,
    "voc devkit": {f"VOCdevkit/VOC2007/{name}": content for name, content in VOC_SPLITS.items()},
    "voc train": VOC | {"ImageSets/Main/train.txt": "a\r\n", "ImageSets/Main/test.txt": "b"},
    "voc top-level listings": VOC | {"train.txt": "C:\\data\\JPEGImages\\a.png", "test.txt": "b.png"},
    "voc roboflow": build_files("{split}/{stem}.png", "{split}/{stem}.xml", VOC_XML),
    "voc mirrored": build_files("images/{split}/{stem}.png", "annotations/{split}/{stem}.xml", VOC_XML),
    **{f"yolo {key}": YOLO | {"data.yaml": DESCRIPTION.format(key)} for key in ("val", "valid", "validation", "test")},
    "yolo other machine": YOLO | {"data.yaml": "names: [cat]\ntrain: /x/images/train\nval: D:\\x\\images\\valid"},
    "yolo names only": YOLO | {"data.yaml": "names: [cat]"},
    "yolo classes": YOLO | {"classes.txt": "cat"},
    "yolo roboflow": ROBOFLOW_YOLO | {"data.yaml": "names: [cat]\ntrain: ../train/images\nval: ../valid/images"},
    "yolo nested classes": ROBOFLOW_YOLO | {"train/labels/classes.txt": "cat", "valid/labels/classes.txt": "cat"},
    "yolo darknet": FLAT_YOLO | {"obj.names": "cat", "train.txt": "data/images/a.png", "test.txt": "./images/b.png"},
    "yolo listings": FLAT_YOLO
    | {"data.yaml": "names: [cat]\ntrain: x.txt\nval: y.txt", "x.txt": "images/a.png", "y.txt": "/x/images/b.png"},
    "coco roboflow": build_files("{split}/{stem}.png", "{split}/_.json", lambda stem: build_coco([f"{stem}.png"])),
    "coco files": build_files("{stem}.png", "instances_{split}2017.json", lambda stem: build_coco([f"{stem}.png"])),
    "labelme": build_files(
        "{split}/{stem}.png", "{split}/{stem}.json", build_labelme({"points": [BOX[:2], BOX[2:]]}, imagePath=None)
    ),
    "cvat": build_files(
        "images/{split}/{stem}.png",
        "annotations.xml",
        f"<annotations>{CVAT_IMAGE.format('a', 'Train')}{CVAT_IMAGE.format('b', 'Valid')}</annotations>",
    ),
    "csv": build_files("{stem}.png", "x.csv", CSV_HEADER + CSV_ROW.format("a", "TRAIN") + CSV_ROW.format("b", "test")),
}


def assert_splits(*arguments):
    for split, stems in {"train": ["a"], "val": ["b"]}.items():
        dataset = read_labels(*arguments, split=split)
        assert list_stems(dataset) == stems
        assert list_objects(dataset) == [("cat", BOX)]
        assert dataset.split
    assert list_stems(read_labels(*arguments, split="all")) == ["a", "b"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_labels_every_layout_resolves_splits(tmp_path, monkeypatch, layout):
    assert_splits(write_tree(tmp_path, LAYOUTS[layout]))
    monkeypatch.chdir(tmp_path)
    assert_splits(".")


@pytest.mark.parametrize(("layout", "directory"), [("voc trainval", "Annotations"), ("yolo val", "labels")])
def test_read_labels_label_directory_has_dataset_splits(tmp_path, layout, directory):
    assert_splits(write_tree(tmp_path, LAYOUTS[layout]) / directory)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("layout", ["yolo val", "yolo classes", "yolo roboflow", "yolo listings", "voc roboflow"])
def test_read_labels_with_image_root_keeps_splits(tmp_path, layout, is_flat):
    files = {
        f"photos/{name[-5:] if is_flat else name}" if content is IMAGE else f"dataset/{name}": content
        for name, content in LAYOUTS[layout].items()
    }
    assert_splits(write_tree(tmp_path, files) / "dataset", tmp_path / "photos")


def test_read_labels_same_stem_in_other_split_is_not_matched(tmp_path):
    write_tree(tmp_path, LAYOUTS["yolo val"] | {"images/valid/a.png": IMAGE})
    assert list_stems(read_labels(tmp_path, tmp_path / "images", "val")) == ["a", "b"]
    assert list_objects(read_labels(tmp_path, tmp_path / "images", "val")) == [("cat", BOX)]
    with pytest.raises(LabelError, match="train/a.txt: it has no image"):
        read_labels(tmp_path, tmp_path / "images/valid", "train")


@pytest.mark.parametrize(
    "files", [YOLO | {"data.yaml": "names: [cat]\ntrain: images/train\nval:"}, VOC | {"ImageSets/Main/train.txt": "a"}]
)
def test_read_labels_missing_val_split_raises(tmp_path, files):
    assert list_stems(read_labels(write_tree(tmp_path, files), split="train")) == ["a"]
    with pytest.raises(LabelError, match="no val or test split, only train"):
        read_labels(tmp_path, split="val")


def test_read_table_unknown_split_raises(tmp_path):
    write_tree(tmp_path, {"x.csv": CSV_HEADER + CSV_ROW.format("a", "train") + CSV_ROW.format("b", "tset")})
    with pytest.raises(LabelError, match="x.csv, line 3: 'tset'"):
        read_labels(tmp_path, split="train")


@pytest.mark.parametrize(("layout", "directory"), [("yolo roboflow", "valid"), ("yolo val", "labels/valid")])
def test_read_labels_split_directory_is_read_entirely(tmp_path, layout, directory):
    dataset = read_labels(write_tree(tmp_path, LAYOUTS[layout]) / directory, split="train")
    assert list_stems(dataset) == ["b"]
    assert list_objects(dataset) == [("cat", BOX)]


def test_read_labels_class_directory_named_train_is_not_a_split(tmp_path):
    write_tree(tmp_path, build_files("{split}/{stem}.png", "{split}/{stem}.xml", VOC_XML, ("train", "bus")))
    assert list_stems(read_labels(tmp_path, split="val")) == ["a", "b"]


def test_evaluate_command_prints_splits_and_rejects_overlap_by_default(tmp_path, capsys, monkeypatch):
    def stop_loading(*args, **kwargs):
        raise ValueError("reached the model")

    monkeypatch.setattr("once_d2.Detector.load", stop_loading)
    write_tree(tmp_path, VOC_SPLITS)
    shutil.copy(tmp_path / "JPEGImages/a.png", tmp_path / "JPEGImages/b.png")
    for options, expected in [([], "1 support images are test images"), (["--allow-overlap"], "reached the model")]:
        assert run_once("evaluate", tmp_path, "--support", tmp_path, *options) == 1
        output = capsys.readouterr()
        assert expected in output.err
        assert output.out == f"Using {tmp_path}: split test, 1 image\nUsing {tmp_path}: split trainval, 1 image\n"


def test_trainer_copy_of_test_image_raises_by_default(labels, tmp_path):
    changes = {"DATASETS.TEST": (register_label_file(write_coco(tmp_path / "test/labels.json", [1, 2])),)}
    with pytest.raises(LabelError, match="1 training images are test images too.*1.png"):
        OnceTrainer(make_tiny_config(labels, tmp_path / "run", changes=changes))
    cfg = make_tiny_config(labels, tmp_path / "run", changes=changes | {"DATASETS.ALLOW_OVERLAP": True})
    assert len(_read_test_data(cfg, [read_labels(labels)])[0]) == 1


def test_read_available_datasets_skips_absent_files(tmp_path):
    (dataset,) = read_available_datasets(["absent.json", str(write_tree(tmp_path, VOC_SPLITS))])
    assert list_stems(dataset) == ["a"]
