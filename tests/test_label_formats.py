"""Every format, read and written."""

import csv
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from once_d2.data import read_labels
from once_d2.data.dataset import get_boxes_and_classes, load_record_image
from once_d2.data.labels.writing import WRITERS, write_labels
from once_d2.errors import ImageError, LabelError, LimitError
from once_d2.results.reports import create_dataset

from .runs import run_once
from .scenes import SHAPES, edit_json, get_real_task_directory, make_scene, write_coco

FORMATS = [*WRITERS, "labelme"]
SPECIAL_NAMES = ["$5_$10", "../x", "=1+1", "<b>", "猫", "no", "007", 'a,b;"c"', "'quoted"]


def list_boxes(dataset):
    """(image, class, box) for every single object, in one order."""
    return sorted(
        (Path(record["file_name"]).stem, dataset.class_names[label], box)
        for record in dataset.records
        for box, label in zip(*(each.tolist() for each in get_boxes_and_classes(record)), strict=True)
    )


def assert_same_boxes(actual, expected, tolerance=0.01):
    def sort_boxes(dataset):
        return sorted(list_boxes(dataset), key=lambda row: (*row[:2], np.dot(row[2], [1, 2.7, 7.3, 19.1])))

    actual, expected = sort_boxes(actual), sort_boxes(expected)
    assert [row[:2] for row in actual] == [row[:2] for row in expected]
    np.testing.assert_allclose([row[2] for row in actual], [row[2] for row in expected], atol=tolerance)


def convert_labels(labels, format):
    """The same labels in a new directory, with copies of the images."""
    dataset, directory = read_labels(labels), labels.parent.with_name(format)
    if format == "labelme":
        directory.mkdir()
        for record in dataset.records:
            name = Path(record["file_name"])
            image_rows = [row for row in list_boxes(dataset) if row[0] == name.stem]
            shapes = [
                {"label": label, "points": [box[2:], box[:2]], "shape_type": "rectangle"}
                for _, label, box in image_rows
            ]
            (directory / f"{name.stem}.json").write_text(json.dumps({"shapes": shapes, "imagePath": name.name}))
    else:
        write_labels(dataset, directory, format, labels.parent)
    (images := directory / {"yolo": "images", "voc": "JPEGImages"}.get(format.partition("-")[0], "")).mkdir(
        exist_ok=True
    )
    for path in labels.parent.glob("*.png"):
        shutil.copy(path, images)
    return directory


def list_label_files(directory):
    return sorted(path for path in directory.rglob("*.*") if path.suffix.lower() != ".png")


@pytest.mark.parametrize(
    ("task", "native"), [("voc", "ImageSets/Main/val.txt"), ("bccd", ""), ("raccoon", ""), ("aquarium", "data.yaml")]
)
def test_read_labels_real_native_formats_match_coco_files(task, native):
    directory = get_real_task_directory(task)
    expected, actual = read_labels(directory / "test.json"), read_labels(directory / native)
    files = {Path(record["file_name"]).resolve() for record in expected.records}
    actual = actual.with_records([record for record in actual.records if Path(record["file_name"]).resolve() in files])
    assert len(actual.records) == len(files)
    assert_same_boxes(actual, expected, 0.02)


@pytest.mark.parametrize("format", FORMATS)
def test_read_labels_windows_file_variants_give_same_boxes(labels, format):
    edit_json(labels, lambda coco: coco["categories"][0].update(name="bälle rot"))
    directory = convert_labels(labels, format)
    for path in list_label_files(directory):
        path.write_text(path.read_text("utf-8-sig").replace("e rot", "e\xa0rot"), "utf-8-sig", newline="\r\n")
        if path.stem == "0":
            path.rename(path.with_suffix(path.suffix.upper()))
    for path in list(directory.rglob("*.png")):
        path.rename(path.with_suffix(".PNG"))
        path.with_name(f"._{path.name}").write_bytes(b"macOS")
    dataset = read_labels(directory)
    assert_same_boxes(dataset, read_labels(labels))
    assert all(load_record_image(record).shape == (240, 320, 3) for record in dataset.records)


@pytest.mark.parametrize("format", WRITERS)
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from(SPECIAL_NAMES), *[st.integers(0, 40)] * 2, *[st.integers(2, 20)] * 2), min_size=1
    )
)
def test_write_labels_round_trips(format, rows):
    with TemporaryDirectory() as directory:
        detections = [{"class": name, "score": 0.5, "box_xyxy": [x, y, x + w, y + h]} for name, x, y, w, h in rows]
        reports = [
            {"image": f"{directory}/images/{name}", "width": 70, "height": 60, "detections": image_rows}
            for name, image_rows in {"=é 1.png": detections, "deep/empty.png": []}.items()
        ]
        Path(directory, "images/deep").mkdir(parents=True)
        for report in reports:
            Image.new("RGB", (70, 60)).save(report["image"])
        dataset = create_dataset(reports, {name: {} for name in SPECIAL_NAMES})
        write_labels(dataset, Path(directory, "out"), format, Path(directory, "images"))
        reloaded = read_labels(Path(directory, "out"), Path(directory, "images"))
        assert sorted(record["file_name"] for record in reloaded.records) == sorted(
            report["image"] for report in reports
        )
        reports[0]["detections"] = [each for index, each in enumerate(detections) if each not in detections[:index]]
        assert_same_boxes(reloaded, create_dataset(reports, dataset.categories))  # Repeated rows are one object.
        if format == "csv":
            cells = [
                cell for row in csv.reader(Path(directory, "out/labels.csv").read_text().splitlines()) for cell in row
            ]
            assert not any(cell.startswith(("=", "+", "@")) for cell in cells)


@pytest.mark.parametrize(
    "text",
    [
        "FileName;Class;XMin;YMin;XMax;YMax\r\n0.png;ball;10,5;20;50;80\r\n",
        "My boxes\n\nimage\tlabel\tx\ty\twidth\theight\n0.png\tball\t10.5\t20\t39.5\t60\n\t\t\n",
        'label, x_min, y_min, x_max, y_max, Image Path\n"ball", 10.5, 20, 50, 80, C:\\Users\\me\\0.PNG\n',
    ],
)
def test_read_table_header_variants_give_same_box(labels, text):
    labels.with_suffix(".csv").write_text(text)
    dataset = read_labels(labels.with_suffix(".csv"))
    assert list_boxes(dataset) == [("0", "ball", [10.5, 20, 50, 80])]
    assert dataset.records[0]["width"] == 320


def test_read_voc_fractional_coordinates_are_clipped(labels):
    edges = "<xmin>-4.5</xmin><ymin>11.25</ymin><xmax>99.5</xmax><ymax>300</ymax>"
    (path := labels.with_name("0.xml")).write_text(
        f"<annotation><object><name>a</name><bndbox>{edges}</bndbox></object></annotation>"
    )
    assert list_boxes(read_labels(path)) == [("0", "a", [0, 10.25, 99.5, 240])]


def test_read_labels_wrong_box_convention_raises(labels):
    corners = [box for boxes in make_scene(0)[1].values() for box in boxes]
    sizes = "".join(f"0.png,a,{x0},{y0},{x1 - x0},{y1 - y0}\n" for x0, y0, x1, y1 in corners)
    labels.with_suffix(".csv").write_text("filename,class,xmin,ymin,xmax,ymax\n" + sizes)
    yolo = convert_labels(labels, "yolo")
    (yolo / "labels/0.txt").write_text("0 100 100 40 40")
    edit_json(labels, lambda c: c.update(annotations=[{"image_id": 0, "category_id": 0, "bbox": b} for b in corners]))
    for path, expected in {
        labels: "x, y, width, height",
        labels.with_suffix(".csv"): "xmax",
        yolo: "fractions",
    }.items():
        with pytest.raises(LabelError, match=f"Expected .*{expected}"):
            read_labels(path)


@pytest.mark.parametrize("format", FORMATS)
def test_read_labels_exif_rotation_is_applied_or_size_mismatch_raises(labels, format):
    directory, exif = convert_labels(labels, format), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(make_scene(0)[0])).save(path := next(directory.rglob("0.png")), exif=exif)
    assert_same_boxes(dataset := read_labels(directory), read_labels(labels))
    assert np.array_equal(load_record_image(dataset.records[0]), make_scene(0)[0])
    if format in ("coco", "voc", "csv"):  # These record the size that they were drawn at.
        Image.fromarray(make_scene(0)[0]).save(path, exif=exif)
        with pytest.raises(LabelError, match="0.png.*EXIF"):
            load_record_image(read_labels(directory).records[0])


@pytest.mark.parametrize("format", FORMATS)
def test_read_labels_corrupted_file_raises_only_library_errors(labels, format):
    directory, rng, error_count = convert_labels(labels, format), np.random.default_rng(0), 0
    paths = [path for path in list_label_files(directory) if path.name != "classes.txt"]
    fragments = b'|\0|\xff|"|-|1e999|nan|null|[]|{}|<|,|\n|: |../'.split(b"|") + [b"9" * 30]
    for _ in range(400):
        path = rng.choice(paths)
        original, start = (content := path.read_bytes()), rng.integers(len(content))
        path.write_bytes(
            original[:start]
            + fragments[rng.integers(len(fragments))]
            + original[start + rng.choice([0, 1, 2, 5, 9999]) :]
        )
        try:
            assert np.isfinite([row[2] for row in list_boxes(read_labels(directory))]).all()
        except (LabelError, LimitError, ImageError) as error:
            assert str(directory) in str(error)
            assert "\n" not in str(error).replace(str(directory), "").strip().split(": ")[-1]
            error_count += 1
        path.write_bytes(original)
    assert error_count > 50


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.slow
def test_evaluate_command_accepts_every_format(labels, format, in_tmp_directory):
    directory = convert_labels(labels, format)
    test = convert_labels(write_coco(Path("test/source/labels.json"), [7]), format)
    assert run_once("evaluate", test, "--support", directory) == 0
    metrics = json.loads(Path("output/evaluate/metrics.json").read_text())
    assert metrics["AP50"] > 85
    assert sorted(metrics["AP_by_class"]) == sorted(SHAPES)


@pytest.mark.slow
def test_detect_command_keeps_label_ids_and_existing_label_files(labels, in_tmp_directory):
    def set_text_ids(coco):
        coco["images"][0]["id"] = "seven"
        coco["annotations"] = [a | {"image_id": "seven"} for a in coco["annotations"]]

    test = edit_json(write_coco(Path("test/labels.json"), [7]), set_text_ids)
    assert run_once("enroll", labels) == 0
    assert (
        run_once("detect", test, "--format", "coco")
        == run_once("detect", "test", "--format", "coco", "--output", "plain")
        == 0
    )
    for directory, image_id in {"output/detect": "seven", "plain": 1}.items():
        written = json.loads(Path(directory, "coco/labels.json").read_text())
        assert {c["name"]: c["id"] for c in written["categories"]} == {"ball": 7, "crate": 0, "cone": 3}
        assert {(a["image_id"], a["category_id"]) for a in written["annotations"]} == {(image_id, i) for i in (7, 0, 3)}
    Path("plain/coco/labels.json").write_text("corrected")
    assert run_once("detect", "test", "--format", "coco", "--output", "plain") == 1
    assert Path("plain/coco/labels.json").read_text() == "corrected"
