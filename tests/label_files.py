"""Small label files and directory trees for the readers' tests."""

import json
from pathlib import Path

from PIL import Image

from once_d2.data.dataset import get_xyxy_box

IMAGE = object()  # In `write_tree`, a 200x100 image whose pixels depend on its path.
VOC_XML = (
    "<annotation><object><name>cat</name>"
    "<bndbox><xmin>81</xmin><ymin>41</ymin><xmax>120</xmax><ymax>60</ymax></bndbox></object></annotation>"
)
YOLO_ROW = "0 0.5 0.5 0.2 0.2\n"
BOX = [80, 40, 120, 60]  # Of both.


def write_tree(root, files):
    """Write text as it is, and other values as JSON."""
    for name, content in files.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE:
            image = Image.new("L", (200, 100))
            image.putdata(name.encode())
            image.save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return root


def list_objects(dataset):
    return [
        (dataset.class_names[annotation["category_id"]], [round(value, 2) for value in get_xyxy_box(annotation)])
        for record in dataset.records
        for annotation in record["annotations"]
    ]


def list_stems(dataset):
    return sorted(Path(record["file_name"]).stem for record in dataset.records)


def build_coco(file_names=("a.png",), **annotation):
    return {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(file_names)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [80, 40, 40, 20]} | annotation],
    }


def build_labelme(*shapes, **keys):
    return {"imagePath": "a.png", "shapes": [{"label": "cat", "shape_type": "polygon"} | s for s in shapes]} | keys
