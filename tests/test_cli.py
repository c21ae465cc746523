import io
import json
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from once_d2.codes.class_file import read_class_file
from once_d2.data.media.images import load_pil_image

from .runs import run_once
from .scenes import SHAPES, make_scene, write_coco

pytestmark = pytest.mark.usefixtures("in_tmp_directory")

CLASSES = Path("classes.safetensors")


def make_ball_arguments(labels):
    return ["--example", labels.parent / "0.png", *(",".join(map(str, box)) for box in make_scene(0)[1]["ball"])]


@pytest.mark.slow
def test_demo_command_counts_coins(capsys):
    assert run_once("demo") == 0
    output = capsys.readouterr().out
    assert 23 <= int(re.search(r"Found (\d+) coins", output)[1]) <= 25  # The photograph has 24.
    assert Image.open(re.search(r"Saved to (\S+)", output)[1]).size == (800, 631)


@pytest.mark.slow
def test_enroll_classes_and_detect_commands_work_in_sequence(labels, capsys):
    assert run_once("enroll", labels, "--shots", 3) == 0
    assert run_once("enroll", "--name", "ball", *make_ball_arguments(labels)) == 0
    capsys.readouterr()
    assert run_once("classes", "--remove", "crate") == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[2:]] == [
        ["ball", "5", "ridge"],
        ["cone", "3", "ridge"],
    ]

    image, boxes = make_scene(6)
    for name in ("photos/a/same.PNG", "photos/b/same.PNG"):
        Path(name).parent.mkdir(parents=True)
        Image.fromarray(image).save(name)
    for _ in range(2):  # The second run must not take the first one's images for input.
        assert run_once("detect", "photos", "--output", "photos") == 0
        results = json.loads(Path("photos/detections.json").read_text())
        assert [result["image"] for result in results] == ["photos/a/same.PNG", "photos/b/same.PNG"]
    for name in ("ball", "cone"):
        detected_boxes = torch.tensor([d["box_xyxy"] for d in results[0]["detections"] if d["class"] == name])
        assert (box_iou(torch.tensor(boxes[name]), detected_boxes).amax(1) > 0.65).all()
    assert Path("photos/b/same.PNG.detected.jpg").is_file()
    assert np.array_equal(Image.open("photos/a/same.PNG"), image)


@pytest.mark.parametrize("name", ["$5_$10", "../x", "007", "猫", "two\nlines"])
def test_commands_keep_special_class_names_as_text(labels, capsys, name):
    assert run_once("enroll", "--name", name, *make_ball_arguments(labels)) == 0
    assert run_once("detect", labels.parent / "0.png") == 0
    assert name.replace("\n", "\\n") in capsys.readouterr().out
    assert json.loads(Path("output/detect/detections.json").read_text())[0]["detections"][0]["class"] == name


def test_enroll_command_escapes_name_for_ascii_terminal(labels, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    assert run_once("enroll", "--name", "猫", *make_ball_arguments(labels)) == 0
    assert b"\\u732b" in terminal.buffer.getvalue()


@pytest.mark.slow
def test_detect_command_corrupt_image_is_reported_and_others_processed(labels, capsys):
    assert run_once("enroll", labels, "--shots", 1) == 0
    (labels.parent / "0.png").write_bytes(b"corrupt")
    assert run_once("detect", labels.parent) == 1
    assert "0.png" in capsys.readouterr().err
    assert len(json.loads(Path("output/detect/detections.json").read_text())) == 1


@pytest.mark.slow
def test_detect_command_large_images_are_loaded_one_at_a_time(labels, monkeypatch):
    references, live_counts = [], []

    def load_and_count(path):
        live_counts.append(sum(each() is not None for each in references))
        references.append(weakref.ref(image := load_pil_image(path)))
        return image

    for index in range(4):
        Image.fromarray(make_scene(index)[0]).save(f"{index}.jpg")
    Path("2.png").write_text("damaged")
    run_once("enroll", labels)
    monkeypatch.setattr("once_d2_cli.commands.detect_images.load_pil_image", load_and_count)
    monkeypatch.setattr("once_d2_cli.commands.detect_images._MAX_OVERLAPPED_PIXELS", 1000)
    assert run_once("detect", "0.jpg", "1.jpg", "2.png", "2.jpg", "3.jpg") == 1
    assert live_counts == [0] * 5
    assert len(json.loads(Path("output/detect/detections.json").read_text())) == 4


@pytest.mark.slow
def test_evaluate_command_support_and_class_file_give_same_metrics(labels, tmp_path):
    test = write_coco(tmp_path / "test" / "labels.json", [10, 11])
    assert run_once("enroll", labels) == 0
    assert (
        run_once("evaluate", test, "--output", "a")
        == run_once("evaluate", test, "--support", labels, "--output", "b")
        == 0
    )
    first, second = (json.loads(Path(directory, "metrics.json").read_text()) for directory in "ab")
    assert first == second
    assert first["AP50"] > 85
    assert list(first["AP_by_class"]) == list(SHAPES)


def test_commands_invalid_arguments_print_one_line_and_keep_class_file(labels, capsys):
    assert run_once("enroll", labels, "--shots", 1) == 0
    before, image = CLASSES.read_bytes(), labels.parent / "0.png"
    shutil.copy(image, "not_classes")
    for arguments, cause in [
        (["enroll", "--name", "x", "--example", "absent.jpg", "1,1,9,9"], "absent.jpg"),
        (["enroll", "--name", "x", "--example", image, "500,1,600,9"], "no area"),
        (["enroll", "--name", "x", "--example", image, "1", "1", "9", "9"], "X0,Y0,X1,Y1"),
        (["enroll", "--name", "x"], "--example"),
        (["enroll", "absent.json"], "absent.json: No such file"),
        (["enroll", labels, "--shots", 0], "at least 1"),
        (["enroll", labels, "--classes", "not_classes"], "Cannot read the class file not_classes"),
        (["classes", "--remove", "ball", "absent"], "'absent'"),
        (["detect", "absent"], "does not exist"),
        (["detect", image, "--classes", "absent"], "no class file"),
        (["detect", image, "--model", "absent"], "zoo"),
        (["evaluate", labels, "--support", labels], "test images too"),
    ]:
        capsys.readouterr()
        assert run_once(*arguments) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert cause in line
        assert CLASSES.read_bytes() == before
        assert Path("not_classes").read_bytes() == image.read_bytes()


@pytest.mark.slow
def test_enroll_command_concurrent_processes_keep_both_classes(labels):
    command = [Path(sys.executable).with_name("once"), "enroll", *make_ball_arguments(labels), "--name"]
    processes = [subprocess.Popen([*command, name]) for name in ("a", "b")]
    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(read_class_file(CLASSES)[0]) == ["a", "b"]
