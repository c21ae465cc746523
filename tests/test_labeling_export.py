"""Exporting the annotation store as a dataset, and importing labels into it."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from detectron2.data import DatasetMapper
from detectron2.data.datasets import load_coco_json, load_voc_instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw

from once_d2.data import read_labels
from once_d2.data.dataset import get_xyxy_box
from once_d2.web.labeling.dataset_export import collect_labels, split_records
from once_d2.web.labeling.store import STORE_FILE_NAME, AnnotationStore

from .labeling_fixtures import BOXES, add_boxes
from .runs import run_once
from .scenes import KEYPOINT_NAMES, edit_json, make_keypoint_sample, write_coco, write_keypoint_coco

IMAGE_NAMES = ["a b#.png", "sub/a b#.png", "a b#.bmp", "turned.jpg", "classes.webp"]

# In its own process, because importing Ultralytics patches OpenCV, Pillow and PyTorch.
ULTRALYTICS_PROGRAM = """
import json, sys
from ultralytics.data import utils, YOLODataset
utils.check_font = lambda font: None  # It would download a font for plots.
results = []
for path in sys.argv[1:]:
    data = utils.check_det_dataset(path, autodownload=False)
    task = "pose" if "kpt_shape" in data else "detect"
    samples = [s for split in ("train", "val") for s in YOLODataset(data[split], data=data, task=task).labels]
    results.append({"task": task, "flip_idx": data.get("flip_idx"), "names": list(data["names"].values())})
    results[-1]["centers"] = sorted(round(x * s["shape"][1]) for s in samples for x in s["bboxes"][:, 0].tolist())
print(json.dumps(results))
"""


@pytest.fixture
def labeled_directory(tmp_path):
    """Five reviewed images with one robot each, under names and in formats that trainers mishandle."""
    label_file = write_keypoint_coco(tmp_path / "source/labels.json", range(5))
    (directory := tmp_path / "photos").joinpath("sub").mkdir(parents=True)
    for seed, name in enumerate(IMAGE_NAMES):
        image, exif = Image.fromarray(make_keypoint_sample(seed)[0]), Image.Exif()
        if name == "turned.jpg":
            image, exif[ExifTags.Base.Orientation] = image.transpose(Image.Transpose.ROTATE_90), 6
        image.save(directory / name, exif=exif)
    edit_json(
        label_file, lambda coco: [e.update(file_name=n) for e, n in zip(coco["images"], IMAGE_NAMES, strict=True)]
    )
    assert run_once("import-labels", directory, label_file, "--image-root", directory) == 0
    return directory


def export_labels(directory, format, *arguments):
    output_directory = directory.parent / format
    assert run_once("export-labels", directory, "--format", format, "--output", output_directory, *arguments) == 0
    return output_directory


def list_boxes(records):
    return np.array(sorted(get_xyxy_box(annotation) for record in records for annotation in record["annotations"]))


def count_rows(directory, table):
    with AnnotationStore(directory / STORE_FILE_NAME).begin_read() as transaction:
        return len(transaction.run_query(f"SELECT * FROM {table}"))


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_detectron2_loads_export_unedited(labeled_directory, format, monkeypatch):
    monkeypatch.setitem(vars(np), "str", str)  # Detectron2 0.6's VOC loader uses this alias, which NumPy removed.
    root, records = export_labels(labeled_directory, format), {}
    for split in ("train", "val"):
        if format == "coco":
            records[split] = load_coco_json(root / split / "labels.json", root / split / "images", f"{root}/{split}")
        else:
            records[split] = load_voc_instances(str(root), split, ["robot"])
    assert [len(each) for each in records.values()] == [3, 2]
    mapper = DatasetMapper(
        True, augmentations=[], image_format="RGB", use_keypoint=True, keypoint_hflip_indices=[0, 2, 1, 3]
    )
    instances = [mapper(record)["instances"] for record in records["train"] + records["val"]]
    boxes = sorted(each.gt_boxes.tensor[0].tolist() for each in instances)
    assert np.array(boxes) == pytest.approx(
        np.array(sorted(make_keypoint_sample(seed)[1] for seed in range(5))), abs=0.51
    )
    assert [each.has("gt_keypoints") for each in instances] == [format == "coco"] * 5


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ultralytics"), reason="Ultralytics is not installed")
def test_ultralytics_loads_boxes_and_poses_unedited(labeled_directory, tmp_path):
    label_file = write_coco(tmp_path / "shapes/photos/labels.json", range(3))
    assert run_once("import-labels", label_file.parent, label_file) == 0
    paths = [export_labels(directory, "yolo") / "data.yaml" for directory in (labeled_directory, label_file.parent)]
    environment = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", ULTRALYTICS_PROGRAM, *paths], env=environment, text=True)
    poses, shapes = json.loads(output.splitlines()[-1])
    assert (poses["task"], poses["flip_idx"], poses["names"]) == ("pose", [0, 2, 1, 3], ["robot"])
    assert poses["centers"] == pytest.approx(
        sorted(sum(make_keypoint_sample(seed)[1][::2]) / 2 for seed in range(5)), abs=0.51
    )
    assert (shapes["task"], sorted(shapes["names"])) == ("detect", ["ball", "cone", "crate"])
    assert len(shapes["centers"]) == 18


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_export_imports_into_empty_directory_with_same_boxes(labeled_directory, tmp_path, format):
    root = export_labels(labeled_directory, format)
    (directory := tmp_path / "again/photos").mkdir(parents=True)
    for _ in range(2):  # The second import adds nothing.
        assert run_once("import-labels", directory, root) == 0
    dataset = read_labels(export_labels(directory, "coco"))
    assert list_boxes(dataset.records) == pytest.approx(
        np.array(sorted(make_keypoint_sample(s)[1] for s in range(5))), abs=0.51
    )
    assert dataset.categories["robot"].get("keypoints") == (None if format == "voc" else KEYPOINT_NAMES)


def test_export_includes_unreviewed_images_only_on_request(session, fake_search, tmp_path):
    add_boxes(session, "ball", boxes=BOXES[0]["ball"][:1])
    add_boxes(session, "ball", 1, BOXES[1]["ball"][:1], status="rejected")
    assert collect_labels(session.images, session.store).dataset.records == []
    records = collect_labels(session.images, session.store, session).dataset.records
    detected = [[[value + 1 for value in box] for box in boxes["ball"]] for boxes in BOXES]
    expected = [[BOXES[0]["ball"][0], detected[0][1]], detected[1][1:], detected[2]]
    assert [[each["bbox"] for each in record["annotations"]] for record in records] == expected


def test_export_names_missing_and_resized_images_and_keeps_the_rest(labeled_directory, tmp_path, capsys):
    (labeled_directory / "turned.jpg").unlink()
    Image.new("RGB", (10, 10)).save(labeled_directory / "classes.webp")
    assert run_once("export-labels", labeled_directory, "--output", tmp_path / "output") == 1
    assert [line.split(":")[0] for line in (tmp_path / "output/skipped.log").read_text().splitlines()] == [
        "classes.webp",
        "turned.jpg",
    ]
    assert len(read_labels(tmp_path / "output").records) == 3
    assert run_once("export-labels", labeled_directory, "--output", tmp_path / "output") == 1
    assert "exists" in capsys.readouterr().err


def test_import_with_conflicting_landmarks_changes_nothing(labeled_directory, tmp_path):
    label_file = write_keypoint_coco(tmp_path / "more/labels.json", [7])
    edit_json(label_file, lambda coco: coco["categories"][0].update(keypoints=list("abcd")))
    assert run_once("import-labels", labeled_directory, label_file) == 1
    assert count_rows(labeled_directory, "annotations") == 5
    assert not list(labeled_directory.glob("uploads/*.png"))


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.floats(0, 0.99), st.integers())
def test_split_is_order_independent_partition_with_reviewed_val(reviewed_flags, val_fraction, seed):
    records = [{"name": str(index), "is_reviewed": flag} for index, flag in enumerate(reviewed_flags)]
    splits = split_records(records, val_fraction, seed)
    assert sorted(splits["train"] + splits["val"], key=records.index) == records
    assert splits["train"]
    assert split_records(records[::-1], val_fraction, seed)["val"] == splits["val"][::-1]
    assert all(record["is_reviewed"] == any(reviewed_flags) for record in splits["val"])


def test_split_depends_on_seed():
    records = [{"name": str(index), "is_reviewed": True} for index in range(50)]
    first, second = (split_records(records, 0.2, seed)["val"] for seed in (0, 1))
    assert len(first) == 10
    assert first != second


@pytest.mark.slow
def test_export_mask_formats_outline_each_box(tmp_path):
    (directory := tmp_path / "photos").mkdir()
    for name in "ab":
        ImageDraw.Draw(image := Image.new("RGB", (200, 160), "navy")).ellipse([50, 40, 130, 120], "orange")
        image.save(directory / f"{name}.png")
    (directory / "labels.csv").write_text("image,class,x0,y0,x1,y1\na.png,disc,50,40,130,120\nb.png,disc,50,40,130,120")
    assert run_once("import-labels", directory, directory / "labels.csv") == 0
    (annotation,) = json.loads((export_labels(directory, "coco-seg") / "train/labels.json").read_text())["annotations"]
    radii = np.linalg.norm(np.reshape(annotation["segmentation"][0], (-1, 2)) - [90, 80], axis=1)
    assert radii == pytest.approx(40, abs=3)
    for format, has_four_corners in [("yolo-seg", False), ("yolo-obb", True)]:
        (label_file,) = export_labels(directory, format).glob("val/labels/[ab].txt")
        vertices = np.loadtxt(label_file)[1:].reshape(-1, 2) * [200, 160]
        assert (len(vertices) == 4) == has_four_corners
        assert (vertices.min(0) + vertices.max(0)) / 2 == pytest.approx([90, 80], abs=2)
