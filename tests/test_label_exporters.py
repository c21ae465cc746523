"""The variants that labeling tools export, and the objects that they denote."""

import base64
import unicodedata

import pytest

from once_d2.data import read_labels
from once_d2.data.dataset import load_record_image
from once_d2.errors import LabelError
from once_d2.utils.names import normalize_class_name

from .label_files import BOX, IMAGE, VOC_XML, YOLO_ROW, build_coco, build_labelme, list_objects, write_tree

ROTATED_BOX = [90, 30, 110, 70]  # BOX after a quarter turn about its center.
TRIANGLES = [[[80, 40], [90, 40], [90, 50]], [[110, 50], [120, 50], [120, 60]]]
CVAT_BOX = '<box label="cat" xtl="80" ytl="40" xbr="120" ybr="60" {}/>'
CVAT_POLYGON = '<polygon label="cat" group_id="1" points="{}"/>'
RECTANGLE = {"x": 40, "y": 40, "width": 20, "height": 20, "rectanglelabels": ["cat"]}


@pytest.fixture
def read_tree(tmp_path):
    return lambda files: read_labels(write_tree(tmp_path, {"a.png": IMAGE} | files))


def build_yolo(rows, description="names: [cat]"):
    return {"a.txt": rows, "data.yaml": description}


def build_cvat(shapes):
    return {"annotations.xml": f'<annotations><image name="a.png">{shapes}</image></annotations>'}


def build_task(*values, image="/data/upload/3/0a1b2c3d-a.png", **annotation):
    results = [{"id": "x", "original_width": 200, "original_height": 100, "value": value} for value in values]
    return {"data": {"image": image}, "annotations": [{"result": results} | annotation]}


def build_voc(extra):
    return {"a.xml": VOC_XML.replace("</object>", f"{extra}</object>")}


SINGLE_OBJECTS = {
    "labelme group": ({"a.json": build_labelme(*({"points": p, "group_id": 0} for p in TRIANGLES))}, BOX),
    "labelme non-objects": (
        {
            "a.json": build_labelme(
                {"points": TRIANGLES[0], "shape_type": "linestrip"},
                {"points": TRIANGLES[0], "label": "__ignore__"},
                {"points": [[80, 40], [119, 59]], "shape_type": "mask"},
            )
        },
        BOX,
    ),
    "yolo tracked": (build_yolo("0 0.5 0.5 0.2 0.2 0.9 7"), BOX),
    "yolo track 1": (build_yolo("0 0.5 0.5 0.2 0.2 0.9 1\n" * 3), BOX),
    "yolo track without score": (build_yolo("0 0.5 0.5 0.2 0.2 7"), BOX),
    "yolo repeated": (build_yolo(YOLO_ROW * 2), BOX),
    "yolo triangle": (build_yolo("0 0.4 0.4 0.6 0.4 0.6 0.6"), BOX),
    "yolo oriented": (build_yolo("0 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6"), BOX),
    "yolo scored polygon": (build_yolo("0 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6 0.9"), BOX),
    "yolo tracked polygon": (build_yolo("0 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6 0.9 4"), BOX),
    "yolo declared triangle": (build_yolo("0 .4 .4 .6 .4 .6 1", "names: [cat]\ntask: segment"), [80, 40, 120, 100]),
    "yolo pose": (build_yolo("0 0.5 0.5 0.2 0.2 0.45 0.45 2 0 0 0"), BOX),
    "yolo case": ({"A.TXT": YOLO_ROW, "classes.txt": "cat", "README.txt": "1 class"}, BOX),
    "coco rotated": ({"x.json": build_coco(attributes={"rotation": 90})}, ROTATED_BOX),
    "coco corners": ({"x.json": build_coco(bbox=BOX, bbox_mode=0)}, BOX),
    "coco polygon": ({"x.json": build_coco(bbox=[], segmentation=[[80, 40, 120, 40, 120, 60]])}, BOX),
    "coco mask": (
        {"x.json": build_coco(bbox=[], segmentation={"size": [100, 200], "counts": [540, 20, 19440]})},
        [5, 40, 6, 60],
    ),
    "voc rotated": (
        build_voc("<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"),
        ROTATED_BOX,
    ),
    "voc robndbox": (
        build_voc("<robndbox><cx>100</cx><cy>50</cy><w>40</w><h>20</h><angle>1.570796</angle></robndbox>"),
        ROTATED_BOX,
    ),
    "voc part": (build_voc("<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"), BOX),
    "cvat box": (build_cvat(CVAT_BOX.format("") + '<tag label="x"/><polyline label="x" points="1,1;9,9"/>'), BOX),
    "cvat rotated": (build_cvat(CVAT_BOX.format('rotation="90"')), ROTATED_BOX),
    "cvat ellipse": (build_cvat('<ellipse label="cat" cx="100" cy="50" rx="20" ry="10" rotation="90"/>'), ROTATED_BOX),
    "cvat mask": (build_cvat('<mask label="cat" rle="0, 800" left="80" top="40" width="40" height="20"/>'), BOX),
    "cvat group": (build_cvat(CVAT_POLYGON.format("80,40;90,40;90,50") + CVAT_POLYGON.format("99,50;120,60")), BOX),
    "cvat track": (
        {
            "images/frame_000003.PNG": IMAGE,
            "annotations.xml": '<annotations><track label="cat">{}{}</track></annotations>'.format(
                CVAT_BOX.format('frame="3" outside="0"'), CVAT_BOX.format('frame="4" outside="1"')
            ),
        },
        BOX,
    ),
    "studio upload": ({"x.json": [build_task(RECTANGLE), build_task(image="b.png", was_cancelled=True)]}, BOX),
    "studio local": ({"x.json": [build_task(RECTANGLE, image="/data/local-files/?d=my%20set/a.png")]}, BOX),
    "studio rotated": ({"x.json": [build_task(RECTANGLE | {"rotation": 90})]}, [60, 40, 80, 80]),
    "studio separate labels": (
        {"x.json": [build_task({"points": [[40, 40], [60, 40], [60, 60]]}, {"labels": ["cat"]})]},
        BOX,
    ),
    "studio ellipse": (
        {"x.json": [build_task({"x": 50, "y": 50, "radiusX": 10, "radiusY": 10, "ellipselabels": ["cat"]})]},
        BOX,
    ),
    "studio json-min": ({"x.json": [{"image": "s3://b/a.png", "label": [RECTANGLE | {"original_width": 200}]}]}, BOX),
}


@pytest.mark.parametrize("case", SINGLE_OBJECTS)
def test_read_labels_single_object_gives_its_box(read_tree, case):
    files, expected = SINGLE_OBJECTS[case]
    dataset = read_tree(files)
    assert list_objects(dataset) == [("cat", expected)]
    assert dataset.class_names == ["cat"]
    assert load_record_image(dataset.records[0]).shape == (100, 200, 3)


CONFLICTING_ANNOTATIONS = build_task(RECTANGLE)["annotations"] + build_task(RECTANGLE | {"x": 10})["annotations"]
CSV_HEADER = "filename,class,xmin,ymin,xmax,ymax,angle\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (build_yolo("0 0.5 0.5 0.2 0.2 0.9 1"), "a.txt.*triangles, or boxes with a score"),
        (build_yolo("0 0.5 0.5 0.2 0.2 0.45 0.45 0.55 0.55"), r"a.txt.*kpt_shape: \[2, 2\]"),
        (build_yolo("0 0.5 0.5 0.2 0.2 0.45 0.45 0.9 0.55 0.55 0.8"), r"a.txt.*kpt_shape: \[2, 3\]"),
        (build_yolo("0 0.5 0.5 0.2 0.2 1.57"), "a.txt, line 1.*neither a score nor a track id"),
        (build_yolo(YOLO_ROW) | {"b.txt": YOLO_ROW}, "b.txt: it has no image"),
        (build_yolo(YOLO_ROW) | {"a.jpg": IMAGE}, "a.txt.*could mean"),
        (build_yolo(YOLO_ROW, "nc: 2\nnames: [cat]"), "data.yaml: nc is 2"),
        ({"x.json": build_coco(bbox=[0.1, 0.1, 1.002, 0.5])}, "x.json.*fractions"),
        ({"x.csv": CSV_HEADER + "a.png,cat,80,40,120,60\na.png,cat,0.1,0.1,1.002,0.5"}, "x.csv.*fractions"),
        ({"x.csv": CSV_HEADER + "a.png,cat,80,40,120,60,30"}, "x.csv, line 2.*rotated"),
        ({"a.json": build_labelme({"points": TRIANGLES[0], "shape_type": "spline"})}, "a.json.*spline"),
        ({"a.json": build_labelme(), "b.json": build_labelme()}, "b.json.*a.png is labeled twice"),
        (build_cvat('<spline label="cat"/>'), "annotations.xml.*spline"),
        (
            {"x.json": [build_task() | {"annotations": CONFLICTING_ANNOTATIONS}]},
            "x.json, task 1.*2 annotations that differ",
        ),
        ({"x.json": [build_task({"rle": [0], "brushlabels": ["cat"]})]}, "x.json, task 1.*brush"),
        ({"x.json": [build_task() | {"annotations": []}]}, "x.json has no annotated task"),
    ],
)
def test_read_labels_ambiguous_file_error_names_file(read_tree, files, expected):
    with pytest.raises(LabelError, match=expected):
        read_tree(files)


def test_read_labelme_groups_are_per_label(read_tree):
    shapes = [{"points": p, "group_id": 1, "label": name} for p, name in zip(TRIANGLES, ["cat", "dog"], strict=True)]
    assert list_objects(read_tree({"a.json": build_labelme(*shapes)})) == [
        ("cat", [80, 40, 90, 50]),
        ("dog", [110, 50, 120, 60]),
    ]


def test_read_labelme_embedded_image_is_extracted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    encoded = base64.b64encode((write_tree(tmp_path, {"x.png": IMAGE}) / "x.png").read_bytes()).decode()
    write_tree(tmp_path, {"labels/a.json": {"shapes": [], "imageData": encoded}})
    assert load_record_image(read_labels(tmp_path / "labels").records[0]).shape == (100, 200, 3)


@pytest.mark.parametrize(
    "files",
    [
        build_yolo("0 0.5 0.5 0.2 0.2 0.45 0.45 0.9 0.1 0.1 0.003 0.8 5", "names: [cat]\nkpt_shape: [2, 3]"),
        build_yolo("0 0.5 0.5 0.2 0.2 0.45 0.45 0 0", "names: [cat]\nkpt_shape: [2, 2]"),
        {"x.json": build_coco(keypoints=[90, 45, 0.9, 20, 10, 0.003])},
        build_cvat(
            CVAT_BOX.format('group_id="1"') + '<skeleton label="cat" group_id="1"><points label="a" points="90,45"/>'
            '<points label="b" outside="1" points="20,10"/></skeleton>'
        ),
    ],
)
def test_read_labels_hidden_or_low_confidence_keypoints_are_unlabeled(read_tree, files):
    dataset = read_tree(files)
    assert list_objects(dataset) == [("cat", BOX)]
    assert dataset.records[0]["annotations"][0]["keypoints"] == [90, 45, 2, 0, 0, 0]


def test_read_yolo_matches_unicode_forms_and_names_classes_from_nc(tmp_path):
    files = {"images/caf\xe9.png": IMAGE, "labels/cafe\u0301.txt": YOLO_ROW, "data.yaml": "nc: 2"}
    assert list_objects(read_labels(write_tree(tmp_path, files))) == [("class_0", BOX)]


def test_read_coco_parent_category_with_same_name_keeps_used_id(read_tree):
    coco = build_coco()
    coco["categories"].insert(0, {"id": 0, "name": "cat", "supercategory": "none"})
    assert read_tree({"x.json": coco}).get_class_ids() == [1]


def test_read_coco_image_listed_twice_is_merged(read_tree):
    assert len(read_tree({"x.json": build_coco(["a.png", "a.png"])}).records) == 1


@pytest.mark.parametrize("files", [build_voc("<difficult>1.0</difficult>"), {"x.json": build_coco(ignore=1)}])
def test_read_labels_difficult_object_is_flagged(read_tree, files):
    (annotation,) = read_tree(files).records[0]["annotations"]
    assert annotation["iscrowd"] == annotation["difficult"] == 1


def test_normalize_class_name_unicode_variants_are_equal():
    names = ["café noir", unicodedata.normalize("NFD", "café noir"), "\ufeffcafé\xa0noir "]
    assert {normalize_class_name(name) for name in names} == {"caf\xe9 noir"}
