import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from once_d2.data import read_labels
from once_d2.data.dataset import get_xyxy_box, load_record_image
from once_d2.errors import LabelError
from once_d2.legacy.training.views import View

from .scenes import SHAPES, edit_json, make_scene


def get_class_boxes(dataset, index, name):
    annotations = dataset.records[index]["annotations"]
    return [get_xyxy_box(a) for a in annotations if dataset.class_names[a["category_id"]] == name]


def test_select_classes_keeps_boxes_by_name(labels):
    dataset = read_labels(labels)
    for name in SHAPES:
        assert (
            get_class_boxes(dataset, 1, name)
            == get_class_boxes(dataset.select_classes([name]), 1, name)
            == make_scene(1)[1][name]
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_labels_accepts_file_variants(labels, encoding):
    expected, coco = read_labels(labels), json.loads(labels.read_text())
    coco["categories"][0]["name"] = " 猫 "
    for image in coco["images"]:
        image |= {"width": -1, "height": None, "file_name": ".\\" + image["file_name"]}
    for annotation in coco["annotations"]:
        annotation |= {"image_id": str(annotation["image_id"]), "category_id": float(annotation["category_id"])}
    labels.write_text(json.dumps(coco, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    assert read_labels(labels).records == expected.records
    assert read_labels(labels).class_names[0] == "猫"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda coco: coco.pop("categories"), "'categories' is missing"),
        (lambda coco: coco["annotations"][2].update(category_id=99), "annotation 3"),
        (lambda coco: coco["annotations"][0].update(image_id=99), "image 99"),
        (lambda coco: coco["annotations"][0].update(bbox=[1, 2, 3]), "width, height"),
        (lambda coco: coco["annotations"][0].update(bbox=None), "annotation 1"),
        (lambda coco: coco["annotations"][1].update(bbox=[1, "n/a", 3, 4]), "annotation 2.*n/a"),
        (lambda coco: coco["categories"][0].update(name=None), "category 7 has no name"),
        (lambda coco: coco["categories"][0].update(name=" "), "category 7 has no name"),
        (lambda coco: coco["images"][1].update(id=0), "share an id"),
        (lambda coco: [a.update(bbox=[400, 0, 9, 9]) for a in coco["annotations"]], "no area"),
        (lambda coco: [a.update(bbox=[0.1, 0.1, 0.2, 0.2]) for a in coco["annotations"]], "fractions"),
    ],
)
def test_read_coco_error_names_file_and_cause(labels, edit, cause):
    with pytest.raises(LabelError, match=f"labels.json.*{cause}"):
        read_labels(edit_json(labels, edit))


def test_read_coco_empty_box_is_skipped_with_warning(labels, caplog):
    dataset = read_labels(edit_json(labels, lambda coco: coco["annotations"][0].update(bbox=[5, 5, 0, 9])))
    assert get_class_boxes(dataset, 0, "ball") == make_scene(0)[1]["ball"][1:]
    assert "0.png" in caplog.text


def test_load_record_image_size_mismatch_raises(labels):
    dataset = read_labels(edit_json(labels, lambda coco: coco["images"][0].update(width=640, height=480)))
    with pytest.raises(LabelError, match="0.png is 320x240.*640x480"):
        load_record_image(dataset.records[0])


@pytest.mark.parametrize("shots", [1, 3, 50])
def test_sample_is_independent_of_other_classes(labels, shots):
    def sample_cones(dataset, seed):
        return [
            box.tolist() for _, boxes in dataset.sample(shots, seed).load_examples() for box in boxes.get("cone", [])
        ]

    dataset = read_labels(labels)
    for seed in range(5):
        assert sample_cones(dataset, seed) == sample_cones(dataset.select_classes(["cone"]), seed)
        assert len(sample_cones(dataset, seed)) == min(shots, 4)


@given(st.integers(0, 5), st.integers(0, 1000), st.floats(0.3, 1), st.integers(0, 60), st.integers(0, 30))
def test_view_boxes_match_transformed_pixels(view_index, image_index, min_crop, x, y):
    image = np.zeros((80, 120, 3), np.uint8)
    image[y : y + 40, x : x + 50] = 255
    record = {"height": 80, "width": 120, "annotations": [{"bbox": [x, y, 50, 40], "bbox_mode": 1, "category_id": 0}]}
    view = View(view_index, 56, 70, min_crop)
    rows, columns = np.nonzero(view.transform(image_index, 80, 120).apply_image(image)[..., 0] > 127)
    boxes, _ = view.transform_boxes(image_index, record)
    if len(boxes):
        np.testing.assert_allclose(boxes[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)
    else:  # Dropped only if the crop left little of it.
        crop = view.transform(image_index, 80, 120).transforms[0]
        assert image[crop.y0 : crop.y0 + crop.h, crop.x0 : crop.x0 + crop.w, 0].sum() / 255 < 0.2 * 50 * 40
