"""A detector that threads share, and a class file that programs share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image

from once_d2 import Detector
from once_d2.codes.class_file import read_class_file, write_class_file
from once_d2.codes.fingerprint import compute_weights_digest
from once_d2.errors import ClassFileError
from once_d2.inference.fingerprints import compute_fingerprint
from once_d2.legacy.class_file import migrate_names
from once_d2.web.detector_service import DetectorService

from .runs import load_detector, run_once
from .scenes import make_examples, make_scene, write_coco

MODEL = "once_r18_base60"  # Fast, and its fingerprint has digests.
TIMEOUT = 60


@pytest.fixture
def small_detector():
    return load_detector(MODEL)


def list_names(path):
    return list(read_class_file(path)[0])


def test_readers_during_enrollment_see_unchanged_classes(small_detector, tmp_path):
    detector, image, observations = small_detector, make_scene(5)[0], []
    for name in ("ball", "cone"):
        detector.enroll(name, make_examples(name, [0]), source="ridge")
    expected, enrolling_thread = detector.detect(image, 0.0), threading.current_thread()

    def read():
        detector.save_classes(tmp_path / "classes")
        return detector.class_names, list_names(tmp_path / "classes"), detector.detect(image, 0.0)

    def read_from_another_thread(*_):
        if threading.current_thread() is enrolling_thread:
            observations.append(executor.submit(read).result(TIMEOUT))

    with ThreadPoolExecutor(1) as executor, detector.model.backbone.register_forward_hook(read_from_another_thread):
        detector.enroll("cone", background=[make_scene(1)[0]])
    assert len(observations) >= 2
    for names, saved_names, detections in observations:
        assert names == saved_names == ["ball", "cone"]
        assert detections.pred_classes.equal(expected.pred_classes)
        assert detections.scores.equal(expected.scores)


def test_enroll_from_many_threads_keeps_every_example(small_detector):
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda seed: small_detector.enroll("ball", make_examples("ball", [seed])), range(8)))
    assert small_detector.get_class_records()["ball"].examples == 16


def test_detect_during_class_change_keeps_its_snapshot(small_detector, tmp_path):
    service, searching_thread = DetectorService(small_detector, tmp_path / "classes"), threading.current_thread()
    service.change_classes(lambda detector: detector.enroll("ball", make_examples("ball")))
    expected = service.detect_in_image(make_scene(5)[0], 0.0)

    def replace_classes(detector):
        detector.enroll("cone", make_examples("cone", [0]))
        detector.remove("ball")

    def change_from_another_thread(*_):
        if threading.current_thread() is searching_thread:
            executor.submit(service.change_classes, replace_classes).result(TIMEOUT)

    with (
        ThreadPoolExecutor(1) as executor,
        small_detector.model.backbone.register_forward_hook(change_from_another_thread),
    ):
        assert service.detect_in_image(make_scene(5)[0], 0.0) == expected
    assert small_detector.class_names == ["cone"]


def test_save_classes_keeps_classes_never_loaded(small_detector, tmp_path):
    path, other = tmp_path / "classes", load_detector(MODEL)
    for name in ("ball", "cone"):
        other.enroll(name, make_examples(name, [0]))
    other.save_classes(path)
    small_detector.enroll("crate", make_examples("crate", [0]), source="ridge")
    small_detector.save_classes(path)
    assert list_names(path) == ["ball", "cone", "crate"]
    other.remove("cone")
    other.rename("ball", "toy")
    other.save_classes(path)
    assert list_names(path) == ["crate", "toy"]

    before = path.read_bytes()
    small_detector.enroll("toy", make_examples("ball", [1]))
    with pytest.raises(ClassFileError, match=r"classes.*\['toy'\].*overwrite=True"):
        small_detector.save_classes(path)
    assert path.read_bytes() == before
    small_detector.remove("crate")
    small_detector.save_classes(path, overwrite=True)
    assert list_names(path) == ["toy"]


@pytest.mark.parametrize("kind", ["image", "weights", "other model", "damaged"])
def test_save_classes_over_other_file_raises(small_detector, tmp_path, kind):
    path, version_1 = tmp_path / "x.jpg", Path(__file__).with_name("classes_version_1.safetensors").read_bytes()
    weights = Path(__file__).with_name("model_version_1") / "model_final.safetensors"
    Image.fromarray(make_scene(0)[0]).save(path)
    content = {
        "image": path.read_bytes(),
        "weights": weights.read_bytes(),
        "other model": version_1,
        "damaged": version_1[:-9],
    }
    path.write_bytes(content[kind])
    small_detector.enroll("new", make_examples("ball", [0]))
    with pytest.raises(ClassFileError, match="x.jpg"):
        small_detector.save_classes(path)
    assert path.read_bytes() == content[kind]


@pytest.mark.parametrize("kept", ["generator", "ridge"])
def test_class_file_after_removing_or_merging_sources_loads(small_detector, in_tmp_directory, kept):
    sources, model = ["generator", "ridge"], small_detector.model
    for source in sources:
        small_detector.enroll(source, make_examples("ball", [0]), source=source)
    small_detector.save_classes("classes.safetensors")
    records = small_detector.get_class_records()
    assert run_once("classes", "--keep", kept) == 0
    # Version 1 had one digest for both sources, and kept it after a removal.
    digest = compute_weights_digest(
        w for source in sources for w in model.solver.get_source(source).get_statistics_weights(model.backbone)
    )
    write_class_file("version_1", {kept: records[kept]}, f"{model.code_space.fingerprint} {digest}")
    for source in sources:
        write_class_file(source, {source: records[source]}, compute_fingerprint(model, [records[source]]))
    assert run_once("classes", "--classes", "merged", "--merge", *sources) == 0
    for path, names in [("classes.safetensors", [kept]), ("version_1", [kept]), ("merged", sources)]:
        small_detector.replace_classes({})
        small_detector.load_classes(path)
        assert small_detector.class_names == names
    write_class_file("foreign", {kept: records[kept]}, f"{model.code_space.fingerprint} {'0' * 16}")
    with pytest.raises(ClassFileError, match="features"):
        small_detector.load_classes("foreign")


def test_detector_load_leaves_random_state_unchanged():
    before = torch.get_rng_state()
    Detector.load(MODEL)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("spelling", ["cafe\u0301", "caf\u00e9 ", "\ufeffcaf\u00e9\u00a0"])
def test_class_name_spellings_resolve_to_one_class(small_detector, in_tmp_directory, spelling):
    for name in (spelling, "caf\u00e9"):
        small_detector.enroll(name, make_examples("ball", [0]))
    assert small_detector.class_names == ["caf\u00e9"]
    small_detector.save_classes("classes.safetensors")
    assert run_once("classes", "--rename", spelling, "x ", "--keep", " x") == 0
    assert list_names("classes.safetensors") == ["x"]
    small_detector.remove(spelling)
    assert small_detector.class_names == []


def test_migrate_names_normalizes_unless_names_collide():
    assert list(migrate_names({"cafe\u0301": 0, "a": 1, "a ": 2})) == ["caf\u00e9", "a", "a "]


@pytest.mark.slow
def test_evaluate_command_on_enrolled_image_fails(in_tmp_directory, capsys):
    support, copies, clean = (
        write_coco(Path(name, "labels.json"), seeds) for name, seeds in [("a", [0]), ("b", [1, 0]), ("c", [1])]
    )
    assert run_once("enroll", support, "--model", MODEL) == 0
    assert run_once("evaluate", copies, "--model", MODEL) == 1
    assert "was enrolled from the test image" in capsys.readouterr().err
    assert run_once("evaluate", copies, "--model", MODEL, "--allow-overlap") == 0
    assert run_once("evaluate", clean, "--model", MODEL) == 0
