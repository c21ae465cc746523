"""Written labels, loaded by other programs' readers."""

import csv
import re

import pytest
import yaml
from detectron2.data.datasets import load_coco_json
from detectron2.evaluation.pascal_voc_evaluation import parse_rec
from pycocotools.coco import COCO

from once_d2.data import read_labels
from once_d2.data.labels.writing import write_labels
from once_d2.results.reports import create_dataset

from .label_files import BOX, IMAGE, VOC_XML, list_objects, write_tree

FORMULAS = [" =1+1", "x;=1+1", 'x; "@a', "x\t+1", "x\n-1", "x;'=1", "\uff1d1"]


def build_detections(root, detections, categories, name="a.png"):
    write_tree(root, {name: IMAGE})
    detections = [{"score": 0.5, "box_xyxy": BOX} | each for each in detections]
    return create_dataset(
        [{"image": str(root / name), "width": 200, "height": 100, "detections": detections}], categories
    )


def test_write_coco_repeated_file_names_get_unique_ids(tmp_path):
    write_tree(tmp_path, {"x/a.png": IMAGE, "y/a.png": IMAGE, "x/a.xml": VOC_XML, "y/a.xml": VOC_XML})
    dataset = read_labels(tmp_path)
    assert [record["image_id"] for record in dataset.records] == ["x/a.png", "y/a.png"]
    repeated = dataset.with_records([record | {"image_id": "a"} for record in dataset.records])
    for name, each in {"unique": dataset, "repeated": repeated}.items():
        write_labels(each, tmp_path / name, "coco", tmp_path)
        assert len(COCO(tmp_path / name / "labels.json").imgs) == 2
        records = load_coco_json(str(tmp_path / name / "labels.json"), "")
        assert [(r["file_name"], len(r["annotations"])) for r in records] == [("x/a.png", 1), ("y/a.png", 1)]


def test_write_voc_output_is_readable_by_detectron2(tmp_path):
    write_labels(build_detections(tmp_path, [{"class": "cat"}], {"cat": {}}), tmp_path / "voc", "voc", tmp_path)
    (stem,) = (tmp_path / "voc/ImageSets/Main/default.txt").read_text().split()
    (parsed,) = parse_rec(str(tmp_path / f"voc/Annotations/{stem}.xml"))
    assert (parsed["name"], parsed["bbox"]) == ("cat", [81, 41, 120, 60])


@pytest.mark.parametrize("stem", ["a", "classes"])
def test_write_yolo_with_keypoints_gives_complete_dataset(tmp_path, stem):
    categories = {"cat": {"keypoints": ["nose", "tail"]}, "pin": {"keypoints": ["tip"]}, "ball": {}}
    keypoints = {"cat": {"nose": [90, 45, 0.9], "tail": [210, 45, 0.9]}, "pin": {"tip": [100, 50, 0.9]}}
    detections = [{"class": name, "points": each} for name, each in keypoints.items()] + [{"class": "ball"}]
    dataset = build_detections(tmp_path, detections, categories, f"{stem}.png")
    write_labels(dataset, output := tmp_path / "yolo", "yolo", tmp_path, copy_images=True)
    description = yaml.safe_load((output / "data.yaml").read_text())
    assert all((output / description[split] / f"{stem}.png").is_file() for split in ("train", "val"))
    rows = [line.split() for line in (output / f"labels/{stem}.txt").read_text().splitlines()]
    assert description["kpt_shape"] == [2, 3]
    assert [len(row) for row in rows] == [11] * 3
    assert next(path for path in output.rglob("classes.txt") if "cat" in path.read_text())
    reloaded = read_labels(output, split="val")
    assert list_objects(reloaded) == list_objects(dataset)
    assert [a.get("keypoints") for a in reloaded.records[0]["annotations"]] == [
        [90, 45, 2, 0, 0, 0],
        [100, 50, 2],
        None,
    ]
    assert reloaded.categories["pin"]["keypoints"] == ["tip"]


def test_write_csv_escapes_formulas_for_every_delimiter(tmp_path):
    dataset = build_detections(
        tmp_path, [{"class": name} for name in FORMULAS], dict.fromkeys(FORMULAS, {}), "x;=1.png"
    )
    write_labels(dataset, tmp_path / "csv", "csv", tmp_path)
    lines = (tmp_path / "csv/labels.csv").read_text("utf-8-sig").splitlines(keepends=True)
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(lines, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if re.match(r"\s*[=+\-@\uff1d]", cell)]
    assert list_objects(read_labels(tmp_path / "csv", tmp_path)) == [(name.strip(), BOX) for name in FORMULAS]
