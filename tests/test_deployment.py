"""The faster runtime, video, and ONNX."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision.ops import box_iou

from once_d2 import Detector, model_zoo
from once_d2.data.media.video import Video, open_video_writer
from once_d2.errors import ImageError
from once_d2.modeling.backbone.runtime import CompiledNetwork
from once_d2.modeling.backbone.vit import PatchTokens
from once_d2.utils.streaming import prefetch_map

from .runs import GUIDED_MODEL, run_once
from .scenes import SHAPES, make_examples, make_scene

pytestmark = pytest.mark.usefixtures("without_backbone_cache")

DOCS_PAGE = Path(__file__).parents[1] / "docs/deployment.md"
PHOTOS = {"photo.png": (7, (900, 620)), "photo_5.png": (5, (900, 620)), "portrait.png": (8, (300, 420))}  # Seed, size.


def write_onnx_inputs():
    """Write the images that the documented examples read, and return the ground-truth boxes of each of `PHOTOS`."""
    Image.fromarray(make_scene(6)[0]).save("example.png")
    scenes = {path: make_scene(*arguments) for path, arguments in PHOTOS.items()}
    for path, (image, _) in scenes.items():
        Image.fromarray(image).save(path)
    return {path: boxes for path, (_, boxes) in scenes.items()}


def build_detector(runtime, precision, model="once_dinov2_s"):
    cfg = model_zoo.get_trained_config(model, "cpu")
    cfg.MODEL.ONCE.RUNTIME, cfg.MODEL.ONCE.PRECISION = runtime, precision
    return Detector(cfg)


@pytest.fixture(scope="module")
def runtime_detectors():
    """By runtime and precision, with the class "ball". Tests do not modify them."""
    detectors = {key: build_detector(*key) for key in [("pytorch", "fp32"), ("auto", "fp32"), ("auto", "auto")]}
    for detector in detectors.values():
        detector.enroll("ball", make_examples("ball", [0]))
    return detectors


def test_patch_tokens_at_any_size_match_timm():
    name, image = "vit_small_patch14_reg4_dinov2.lvd142m", torch.randn(1, 3, 70, 126, generator=torch.Generator())
    with torch.no_grad():
        expected = timm.create_model(name, pretrained=True, dynamic_img_size=True).eval().forward_features(image)
    torch.testing.assert_close(PatchTokens(name, [11])(image)[0], expected[:, 5:], atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [5, 7])
def test_detect_every_runtime_and_precision_gives_same_boxes(runtime_detectors, seed):
    for (runtime, _), detector in runtime_detectors.items():
        assert isinstance(detector.model.backbone.trunk, CompiledNetwork) == (runtime == "auto")
    expected, *results = (detector.detect(make_scene(seed)[0]) for detector in runtime_detectors.values())
    assert len(expected) == 2
    for actual, tolerance in zip(results, (1e-3, 0.03), strict=True):
        torch.testing.assert_close(actual.scores, expected.scores, atol=tolerance, rtol=0)
        assert box_iou(actual.pred_boxes.tensor, expected.pred_boxes.tensor).amax(1).min() > 1 - 2 * tolerance


@pytest.mark.parametrize("shape", [(1, 3, 14, 14), (1, 3, 14, 70), (3, 3, 56, 28)])
@pytest.mark.slow
def test_compiled_backbone_at_any_shape_matches_pytorch(shape, runtime_detectors):
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    compiled, eager = (runtime_detectors[runtime, "fp32"].model.backbone for runtime in ("auto", "pytorch"))
    torch.testing.assert_close(compiled(images), eager(images), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_load_with_warm_cache_opens_no_socket_and_imports_no_telemetry(detector):
    program = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and __import__("os")._exit(3))
import numpy, once_d2
detector = once_d2.Detector.load(device="cpu", base_classes=True)
detector.detect(numpy.zeros((50, 50), "uint8"))
assert "openvino" in sys.modules
assert not any(name.startswith(("openvino_telemetry", "timm")) for name in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_detect_each_prefetches_few_images_and_raises_in_order(detector):
    consumed = []
    stream = prefetch_map(lambda item: item, (consumed.append(item) or item for item in range(1000)))
    assert [next(stream) for _ in range(5)] == list(range(5))
    assert len(consumed) < 8
    detector.enroll("ball", make_examples("ball", [0]))
    results = detector.detect_each([make_scene(1)[0], "absent.jpg"])
    assert next(results).scores.equal(detector.detect(make_scene(1)[0]).scores)
    with pytest.raises(ImageError, match="absent.jpg"):
        next(results)


@pytest.mark.slow
def test_detect_command_on_video_writes_detections_and_annotated_video(labels, in_tmp_directory, capsys):
    with open_video_writer(Path("clip.mp4"), 5) as write:
        for seed in range(4):
            write(make_scene(seed)[0])
    Path("broken.mp4").write_bytes(Path("clip.mp4").read_bytes()[:500])
    assert run_once("enroll", labels) == 0
    assert run_once("detect", "broken.mp4", "clip.mp4") == 1
    assert "broken.mp4" in capsys.readouterr().err
    lines = [json.loads(line) for line in Path("output/detect/clip.mp4.detections.jsonl").read_text().splitlines()]
    assert [(line["frame"], line["seconds"]) for line in lines] == [(0, 0), (1, 0.2), (2, 0.4), (3, 0.6)]
    for seed, line in enumerate(lines):
        boxes = torch.tensor([d["box_xyxy"] for d in line["detections"] if d["class"] == "ball"])
        assert (box_iou(torch.tensor(make_scene(seed)[1]["ball"]), boxes).amax(1) > 0.7).all()
    annotated = Video(Path("output/detect/clip.mp4.detected.mp4"))
    assert (len(list(annotated.read_frames())), annotated.frame_rate) == (4, 5)
    assert np.abs(next(Video(Path("clip.mp4")).read_frames())[1] - make_scene(0)[0].astype(int)).mean() < 8


@pytest.mark.slow
def test_export_with_summary_only_classes_matches_guided_model_without_pytorch(in_tmp_directory):
    detector = build_detector("auto", "fp32", GUIDED_MODEL)
    for name in SHAPES[:2]:
        detector.enroll(name, make_examples(name))
    detector.save_classes("classes.safetensors")
    assert run_once("export") == 0
    gt_boxes = write_onnx_inputs()
    program = "\n".join(re.findall(r"```python\n(.*?)```", DOCS_PAGE.with_name("guided.md").read_text(), re.DOTALL))
    program = program.replace("[[40, 30, 110, 100]]", str(make_scene(6)[1]["cone"]))
    program += """
import sys
assert not {"torch", "once_d2"} & set(sys.modules)
exported, added = ({key: value[part] for key, value in classes.items()} for part in (slice(2), slice(2, None)))
for path in sys.argv[1:]:
    np.savez(path, *detect(path, exported), *detect(path, added))
assert not len(detect("photo.png", classes, 1.0)[0])
"""
    subprocess.run([sys.executable, "-c", program, *PHOTOS], check=True)
    for path in PHOTOS:
        boxes, scores, classes, cones, *_ = map(torch.from_numpy, np.load(f"{path}.npz").values())
        expected = detector.detect(path)
        assert classes.equal(expected.pred_classes), path
        assert len(classes) >= 4, path
        torch.testing.assert_close(scores, expected.scores, atol=2e-3, rtol=0)
        torch.testing.assert_close(boxes, expected.pred_boxes.tensor, atol=0.5, rtol=0)
        assert (box_iou(torch.tensor(gt_boxes[path]["cone"]), cones).amax(1) > 0.7).all(), path


@pytest.mark.slow
def test_exported_exemplar_model_matches_python_without_pytorch(in_tmp_directory):
    detector = build_detector("auto", "fp32")
    for name in SHAPES[:2]:
        detector.enroll(name, make_examples(name))
    detector.save_classes("classes.safetensors")
    assert run_once("export") == 0
    gt_boxes = write_onnx_inputs()
    program = "\n".join(re.findall(r"```python\n(.*?)```", DOCS_PAGE.read_text(), re.DOTALL))
    program = program.replace("[[40, 30, 110, 100]]", str(make_scene(6)[1]["cone"]))
    program += """
import sys
assert not {"torch", "once_d2"} & set(sys.modules)
assert run_graph("encode", {"image": np.zeros((14, 14, 3), "uint8")})["neck"].shape[2:] == (1, 1)
import pickle
assert not any(len(each["scores"]) for each in detect_classes("photo.png", classes, 1.0).values())
pickle.dump({path: detect_classes(path, classes, 0.05) for path in sys.argv[1:]}, open("results", "wb"))
"""
    subprocess.run([sys.executable, "-c", program, *PHOTOS], check=True)
    results = pickle.loads(Path("results").read_bytes())
    for path in PHOTOS:
        detections = detector.detect(path, 0.05)
        for label, name in enumerate(detector.class_names):
            actual, expected = results[path][name], detections[detections.pred_classes == label]
            assert len(expected) >= 2, path
            torch.testing.assert_close(torch.tensor(actual["scores"]), expected.scores, atol=2e-3, rtol=0)
            torch.testing.assert_close(torch.tensor(actual["boxes"]), expected.pred_boxes.tensor, atol=0.5, rtol=0)
        cones = torch.tensor(results[path]["new"]["boxes"][:2])
        assert (box_iou(torch.tensor(gt_boxes[path]["cone"]), cones).amax(1) > 0.7).all(), path
