"""Generated images with known boxes and keypoints."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

SHAPES = ("ball", "crate", "cone")


def make_scene(seed, size=(320, 240)):
    """Return uint8 [H, W, 3] with two of each shape on a noisy background, and their XYXY boxes by class name."""
    rng = np.random.default_rng(seed)
    width, height = size
    image = Image.fromarray(rng.integers(170, 215, (height // 8, width // 8, 3), dtype=np.uint8)).resize(size)
    draw = ImageDraw.Draw(image)
    boxes = {name: [] for name in SHAPES}
    for cell, name in zip(rng.permutation(6).tolist(), SHAPES * 2, strict=True):
        side = int(rng.integers(width // 7, width // 4))
        x0 = cell % 3 * width // 3 + int(rng.integers(2, width // 3 - side))
        y0 = cell // 3 * height // 2 + int(rng.integers(2, height // 2 - side))
        x1, y1 = x0 + side, y0 + side
        if name == "ball":
            draw.ellipse([x0, y0, x1, y1], "crimson", "black", 2)
        elif name == "crate":
            draw.rectangle([x0, y0, x1, y1], "navy", "black", 2)
            draw.line([x0, y0, x1, y1, x1, y0, x0, y1], "gold", 3)
        else:
            draw.polygon([x0, y1, x1, y1, (x0 + x1) / 2, y0], "green", "black", 2)
        boxes[name].append([x0, y0, x1, y1])
    return np.array(image), boxes


def make_crowd_scene(seed):
    """Return uint8 [H, W, 3] with 20 identical balls, and their XYXY boxes in random order."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(170, 215, (48, 60, 3), dtype=np.uint8)).resize((480, 384))
    corners = 96 * np.argwhere(np.ones((5, 4))) + rng.integers(4, 32, (20, 2))
    boxes = rng.permutation(np.c_[corners, corners + 60]).tolist()
    for box in boxes:
        ImageDraw.Draw(image).ellipse(box, "crimson", "black", 2)
    return np.array(image), boxes


def make_examples(name, seeds=(0, 1)):
    return [(image, boxes[name]) for image, boxes in map(make_scene, seeds)]


def write_coco(path, seeds):
    """A label file with its images beside it. Category ids have gaps and are not in order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    ids = dict(zip(SHAPES, (7, 0, 3), strict=True))
    coco = {"images": [], "annotations": [], "categories": [{"id": ids[name], "name": name} for name in SHAPES]}
    for seed in seeds:
        image, boxes = make_scene(seed)
        Image.fromarray(image).save(path.parent / f"{seed}.png")
        coco["images"].append({"id": seed, "file_name": f"{seed}.png", "width": 320, "height": 240})
        for name in SHAPES:
            for x0, y0, x1, y1 in boxes[name]:
                annotation = {"image_id": seed, "category_id": ids[name], "bbox": [x0, y0, x1 - x0, y1 - y0]}
                coco["annotations"].append({"id": len(coco["annotations"]), **annotation})
    path.write_text(json.dumps(coco))
    return path


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    return path


KEYPOINT_NAMES = ["head", "left hand", "right hand", "foot"]


def make_keypoint_sample(seed):
    """Return uint8 [H, W, 3] with one robot in a random pose, its XYXY box, and its keypoints [4, 3]."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(170, 215, (30, 40, 3), dtype=np.uint8)).resize((320, 240))
    draw, center = ImageDraw.Draw(image), rng.uniform([110, 105], [210, 135])
    keypoints = center + [[0, -65], [65, -5], [-65, -5], [0, 65]] + rng.uniform(-18, 18, (4, 2))
    for keypoint, color in zip(keypoints, ["gold", "crimson", "crimson", "navy"], strict=True):
        draw.line([*center, *keypoint], "black", 7)
        draw.ellipse([*(keypoint - 12), *(keypoint + 12)], color, "black", 2)
    draw.rectangle([*(center - 18), *(center + 18)], "green", "black", 2)
    return (
        np.array(image),
        [*(keypoints.min(0) - 12).tolist(), *(keypoints.max(0) + 12).tolist()],
        np.c_[keypoints, [2] * 4],
    )


def write_keypoint_coco(path, seeds):
    """Write a COCO keypoint file, with the images of `make_keypoint_sample` beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    coco = {"images": [], "annotations": [], "categories": [{"id": 4, "name": "robot", "keypoints": KEYPOINT_NAMES}]}
    for seed in seeds:
        image, (x0, y0, x1, y1), keypoints = make_keypoint_sample(seed)
        Image.fromarray(image).save(path.parent / f"{seed}.png")
        coco["images"].append({"id": seed, "file_name": f"{seed}.png"})
        box = [x0, y0, x1 - x0, y1 - y0]
        coco["annotations"].append({"image_id": seed, "category_id": 4, "bbox": box, "keypoints": [*keypoints.flat]})
    path.write_text(json.dumps(coco))
    return path


def get_real_task_directory(name):
    """Return the directory of a task with real images, or skip the test if it is absent."""
    directory = Path(os.getenv("DETECTRON2_DATASETS", "datasets"), name).absolute()
    if not directory.is_dir():
        pytest.skip(f"DETECTRON2_DATASETS has no {name}")
    return directory
