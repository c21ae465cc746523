"""No input is skipped silently, and no failure destroys a file."""

import json
import resource
import runpy
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from once_d2 import Detector
from once_d2.data.image_files import list_visible_files
from once_d2.data.media.video import open_video_writer
from once_d2.results.saving import save_image

from .runs import format_options, make_tiny_settings, make_train_net_command, run_once
from .scenes import make_examples, make_scene, write_coco

pytestmark = pytest.mark.usefixtures("in_tmp_directory")

OUTPUT = Path("output/detect")
IMAGE = Image.fromarray(make_scene(0)[0]).resize((80, 60))


@pytest.fixture(scope="module")
def small_detector():
    detector = Detector.load("once_r18_base60")
    detector.enroll("ball", make_examples("ball", [0]))
    return detector


@pytest.fixture(autouse=True)
def use_small_detector(small_detector, monkeypatch):
    monkeypatch.setattr("once_d2_cli.commands.common.load_detector_with_classes", lambda args: small_detector)


@contextmanager
def limit_file_size(byte_count):
    """Writes past `byte_count` fail, as on a full disk."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_processed_images():
    return [(entry["image"], entry.get("page")) for entry in json.loads((OUTPUT / "detections.json").read_text())]


@pytest.mark.parametrize("name", ["a.png", "a.mp4"])
def test_detect_command_full_disk_keeps_previous_outputs(name, capsys):
    IMAGE.save("a.png")
    with open_video_writer(Path("a.mp4"), 5) as write:
        write(np.asarray(IMAGE))
    assert run_once("detect", name, "--threshold", 1) == 0
    before = read_files(OUTPUT)
    capsys.readouterr()
    with limit_file_size(2000):
        assert run_once("detect", name, "--threshold", 1) == 1
    output = capsys.readouterr()
    assert "Saved" not in output.out
    assert f"{name}.detected" in output.err
    assert read_files(OUTPUT) == before


def test_detect_command_long_or_unwritable_output_names_keep_other_results(capsys):
    names = [f"{'é' * 121}{index}.png" for index in range(2)] + ["blocked.png"]
    for name in names:
        IMAGE.save(name)
    (OUTPUT / "blocked.png.detected.jpg").mkdir(parents=True)
    assert run_once("detect", *names) == 1
    assert "blocked.png" in capsys.readouterr().err
    assert read_processed_images() == [(name, None) for name in names]
    assert len(list(OUTPUT.glob("é*.detected.jpg"))) == 2


def test_save_image_too_wide_for_jpeg_is_downscaled():
    save_image(Image.new("RGB", (70_000, 2)), Path("a.jpg"))
    assert Image.open("a.jpg").size == (65_500, 2)


def test_detect_command_does_not_overwrite_inputs_or_unrelated_files(capsys):
    write_coco(Path("p/detections.json"), [0])
    shutil.copy("p/0.png", "p/0.png.detected.jpg")
    Path("alias").symlink_to("p")
    before = read_files("p")
    for inputs, cause in [
        (["p/detections.json"], "would replace the input"),
        (["p/0.png", "p/0.png.detected.jpg"], "would replace the input"),
        (["p"], "was not written by"),
    ]:
        assert run_once("detect", *inputs, "--output", "alias") == 1
        assert cause in capsys.readouterr().err
        assert read_files("p") == before


def test_detect_command_processes_or_reports_every_image(capsys):
    for directory in ("photos", "elsewhere"):
        Path(directory).mkdir()
    Path("photos/link").symlink_to("../elsewhere")
    IMAGE.save("elsewhere/a.jp2")
    IMAGE.save("photos/no_suffix", "PNG")
    IMAGE.save("photos/stack.tif", save_all=True, append_images=[IMAGE])
    IMAGE.save("photos/raw.dng", "TIFF")
    for name in ("layers.psd", "broken.wmv", "notes.txt", "script.ts"):
        Path("photos", name).write_text("some text")
    assert run_once("detect", "photos") == 1
    expected = [("link/a.jp2", None), ("no_suffix", None), ("stack.tif", 0), ("stack.tif", 1)]
    assert read_processed_images() == [(f"photos/{name}", page) for name, page in expected]
    assert (OUTPUT / "stack.tif.page1.detected.jpg").is_file()
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("raw.dng", "layers.psd", "broken.wmv", "3 of 6 files"))


def test_list_visible_files_does_not_follow_symlink_cycles():
    for path in map(Path, ("a/1.png", "b/2.png", "3.png")):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    for link, target in {"a/b": "../b", "b/a": "../a", "a/up": "..", "a/same": "."}.items():
        Path(link).symlink_to(target)
    assert list_visible_files(Path("a")) == [Path("a/1.png"), Path("a/b/2.png")]


@pytest.mark.slow
def test_train_net_does_not_overwrite_existing_model(train_labels, monkeypatch):
    def run_train_net(*arguments, labels=train_labels, changes=()):
        options = format_options(make_tiny_settings("run", changes={"SOLVER.MAX_ITER": 1} | dict(changes)))
        command = make_train_net_command("quick/once_stage1", *arguments, "--train-labels", labels, *options)
        monkeypatch.setattr(sys, "argv", list(map(str, command[1:])))
        runpy.run_path(sys.argv[0], run_name="__main__")

    def assert_exits_unchanged(cause, *arguments, **options):
        before = read_files("run")
        with pytest.raises(SystemExit, match=cause):
            run_train_net(*arguments, **options)
        assert read_files("run") == before

    monkeypatch.setattr("detectron2.utils.logger.setup_logger", lambda *args, **options: None)
    monkeypatch.setattr("detectron2.utils.collect_env.collect_env_info", str)
    assert_exits_unchanged("mistyped.json", labels="mistyped.json")
    run_train_net("--resume")
    assert_exits_unchanged("Add --resume")
    assert_exits_unchanged("mistyped.json", "--resume", labels="mistyped.json")
    assert_exits_unchanged("CROP_SIZE is 64, but 32", "--resume", changes={"MODEL.ONCE.GENERATOR.CROP_SIZE": 64})
    run_train_net("--resume")
    Path("run/last_checkpoint").unlink()  # As in a directory that `once adapt` wrote.
    assert_exits_unchanged("never overwritten", "--resume")
