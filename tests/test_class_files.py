"""Stored classes, and the limits on input."""

import json
import multiprocessing
import os
import resource
import signal
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from once_d2 import Detector, limits
from once_d2.codes.class_file import read_class_file, write_class_file
from once_d2.codes.records import pack_records, unpack_records
from once_d2.data import read_labels
from once_d2.errors import ClassFileError, ImageError, LimitError, ModelError
from once_d2.modeling.backbone.pretrained import create_timm_model
from once_d2.utils.files import write_atomically

from .runs import run_once
from .scenes import KEYPOINT_NAMES, make_examples, make_keypoint_sample, make_scene

# Made from `scenes`: "ball" from seeds 0 and 1 with a cone as a negative, and "puppet" from seeds 0 to 2.
VERSION_1 = Path(__file__).with_name("classes_version_1.safetensors")


@pytest.mark.slow
def test_load_classes_version_1_file_restores_boxes_and_keypoints(detector):
    detector.load_classes(VERSION_1)
    assert [(name, r.examples) for name, r in detector.get_class_records().items()] == [("ball", 4), ("puppet", 3)]
    image, boxes = make_scene(5)
    assert (box_iou(torch.tensor(boxes["ball"]), detector.detect(image).pred_boxes.tensor).amax(1) > 0.8).all()
    image, box, points = make_keypoint_sample(9)
    assert detector.point_names == {"puppet": tuple(KEYPOINT_NAMES)}
    assert np.abs(detector.locate_landmarks("puppet", image, [box])[0, :, :2].numpy() - points[:, :2]).max() < 15


def test_read_class_file_with_flipped_bit_raises(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "classes"
    header = 8 + struct.unpack("<Q", whole[:8])[0]
    rng = np.random.default_rng(0)
    for index in [*rng.integers(header, size=150), *rng.integers(len(whole), size=100), *range(len(whole))[-400::8]]:
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1 << rng.integers(8)]) + whole[index + 1 :])
        with pytest.raises(ClassFileError, match="classes"):
            read_class_file(path)


def _write_until_stopped(path, action):
    signal.signal(signal.SIGXFSZ, action)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    write_atomically(path, bytes(50_000))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(("action", "status"), [(signal.SIG_DFL, -signal.SIGXFSZ), (signal.SIG_IGN, 1)])
def test_write_atomically_killed_or_disk_full_keeps_old_file(tmp_path, action, status):
    (path := tmp_path / "classes").write_bytes(b"old")
    process = multiprocessing.get_context("fork").Process(target=_write_until_stopped, args=(path, action))
    process.start()
    process.join()
    assert process.exitcode == status
    assert path.read_bytes() == b"old"


def test_classes_command_merge_rename_and_keep_apply_or_change_nothing(in_tmp_directory, capsys):
    records, features = read_class_file(VERSION_1)
    write_class_file("other", {"ball": replace(records["ball"], examples=9), "new": records["ball"]}, features)
    write_class_file("foreign", {"far": records["ball"]}, "another backbone")
    assert run_once("classes", "--merge", VERSION_1, VERSION_1) == 0
    before = Path("classes.safetensors").read_bytes()
    for arguments, cause in [
        (["--merge", "other"], "other examples of ['ball']"),
        (["--merge", "foreign"], "another backbone"),
        (["--rename", "ball", "puppet"], "already"),
        (["--keep", "bal"], "'bal'"),
    ]:
        assert run_once("classes", *arguments) == 1
        assert cause in capsys.readouterr().err
        assert Path("classes.safetensors").read_bytes() == before
    assert (
        run_once("classes", "--rename", "ball", "猫")
        == run_once("classes", "--merge", "other", "--keep", "猫", "new", "puppet")
        == 0
    )
    assert read_class_file("classes.safetensors")[0] == {
        "猫": records["ball"],
        "puppet": records["puppet"],
        "new": records["ball"],
    }


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_detect_oversized_image_raises_from_header(detector, tmp_path, side):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (path := tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with pytest.raises(ImageError, match="huge.png.*150,000,000"):
        detector.detect(path)


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.xml", "a.yaml", "a.png", "a.safetensors"])
def test_readers_with_oversized_file_raise_before_reading(detector, tmp_path, name):
    (path := tmp_path / name).touch()
    os.truncate(path, limits.FILE_BYTES + 1)
    with pytest.raises((LimitError, ImageError), match=f"{name}.*the limit is"):
        {".png": detector.detect, ".safetensors": detector.load_classes}.get(path.suffix, read_labels)(path)


def test_enroll_past_limits_changes_nothing(detector, monkeypatch):
    image, boxes = make_examples("ball")[0]
    detector.enroll("ball", [(image, boxes)])
    for name, given in [("x" * 201, [(image, boxes)]), ("a", [(image, boxes * 5001)]), ("a", [None] * 1_000_001)]:
        with pytest.raises(LimitError):
            detector.enroll(name, given)
    monkeypatch.setattr(limits, "CLASSES", 1)
    with pytest.raises(LimitError):
        detector.enroll("second", [(image, boxes)])
    assert detector.class_names == ["ball"]


def test_create_backbone_offline_reports_download_command(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ModelError, match="hf download timm/resnet18.a1_in1k.*huggingface/hub"):
        create_timm_model("resnet18.a1_in1k")


def test_load_config_with_python_tag_runs_no_code(tmp_path):
    (tmp_path / "config.yaml").write_text(f"SEED: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    with pytest.raises(ModelError):
        Detector.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [("name", 3), ("source", None), ("examples", -1), ("evidence", "x"), ("exemplars", [{"kind": "x"}])],
)
def test_unpack_records_with_invalid_manifest_field_names_it(key, value):
    tensors = pack_records(*read_class_file(VERSION_1))
    manifest = json.loads(bytes(tensors["manifest"].tolist()))
    manifest["classes"][1][key] = value
    tensors["manifest"] = torch.tensor(list(json.dumps(manifest).encode()), dtype=torch.uint8)
    with pytest.raises(ClassFileError, match=f"manifest.classes.1.{key}.* is invalid"):
        unpack_records(tensors)


def test_class_file_with_undecodable_image_path_round_trips(detector, tmp_path):
    path, (image, boxes) = tmp_path / os.fsdecode(b"caf\xe9.png"), make_examples("ball")[0]
    Image.fromarray(image).save(path)
    detector.enroll("ball", [(path, boxes)])
    detector.save_classes(tmp_path / "classes")
    assert read_class_file(tmp_path / "classes")[0] == detector.get_class_records()
