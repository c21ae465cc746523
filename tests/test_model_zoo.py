import os
import pickle
from pathlib import Path

import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from torchvision.ops import box_iou

from once_d2 import Detector, model_zoo
from once_d2.config import load_config
from once_d2.data import register_task
from once_d2.errors import ModelError
from once_d2.protocols import Benchmark, Learner, run_batch_protocol
from once_d2.structures.tiles import to_tensor
from once_d2.utils.precision import get_backbone_dtype

from .photos import load_photo
from .scenes import make_examples, make_scene, write_coco

CONFIGS = Path(__file__).parents[1] / "configs"
# These are merged over another config, which sets the architecture.
OVERLAY_CONFIGS = {f"Base-{name}" for name in ("R18", "Shapes", "FeatureReweight", "MAML", "Landmarks", "Person")}
NOVEL_IDS = {1, 2, 3, 4, 5, 6, 7, 9, 16, 17, 18, 19, 20, 21, 44, 62, 63, 64, 67, 72}
# On `benchmark`, on a CPU. The margin allows for differences between runtimes, and between bf16 and fp32.
MEASURED_AP = {
    "linear_r50_base60": 70.9,
    "once_dinov2_b": 89.4,
    "once_dinov2_s": 85.1,
    "once_dinov2_s_base60": 89.5,
    "once_guided_s": 85.1,
    "once_r18_base60": 10.8,
}
AP_MARGIN = 3


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    """Three classes, with one support scene and three test scenes."""
    directory = tmp_path_factory.mktemp("task")
    write_coco(directory / "support_2shot_seed0.json", [0])
    write_coco(directory / "test.json", [10, 11, 12])
    register_task(str(directory), directory)
    return Benchmark(str(directory), [2], [0])


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: path.name)
def test_config_loads_and_names_registered_datasets(path):
    cfg = model_zoo.get_config(str(path.relative_to(CONFIGS)))
    names = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST, cfg.DATASETS.SUPPORT)
    assert [name for name in names if name and name not in DatasetCatalog] == []
    if path.stem in OVERLAY_CONFIGS:
        cfg = model_zoo.get_config("quick/once_stage2")
        cfg.merge_from_file(str(path))
    expected = "MAML" if "maml" in path.name.lower() else "ONCE"
    assert expected == cfg.MODEL.META_ARCHITECTURE


@pytest.mark.slow
@pytest.mark.parametrize("name", model_zoo.list_models())
def test_shipped_model_has_expected_base_classes_and_reaches_ap_floor(name, benchmark):
    learner = Learner(model_zoo.get_trained_config(name))
    held_out = NOVEL_IDS if name.endswith("base60") else set()
    assert list(learner.classes) == [c["name"] for c in COCO_CATEGORIES if c["isthing"] and c["id"] not in held_out]
    (run,) = run_batch_protocol(learner, benchmark)
    assert run.result.compute_group_means(run.added, run.seen)["novel"]["AP"] > MEASURED_AP[name] - AP_MARGIN


@pytest.mark.slow
def test_model_takes_and_returns_detectron2_dicts():
    model = model_zoo.get("once_dinov2_s", trained=True).eval()
    names = model.code_book.names
    coffee = {"image": to_tensor(load_photo("coffee")), "height": 800, "width": 1200}
    with torch.no_grad():
        instances, other = (output["instances"] for output in model([coffee, {"image": to_tensor(make_scene(0)[0])}]))
    assert (instances.image_size, other.image_size) == ((800, 1200), (240, 320))
    best_cup = instances[instances.pred_classes == names.index("cup")].pred_boxes.tensor[:1].cpu()
    assert box_iou(best_cup, 2 * torch.tensor([[170, 15, 410, 305]])) > 0.5


def test_shipped_weights_have_cards_and_total_under_40_mb():
    weights = [Path(model_zoo.get_checkpoint_url(name)) for name in model_zoo.list_models()]
    assert all((path.parents[1] / "cards" / f"{path.stem}.md").is_file() for path in weights)
    assert 0 < sum(path.stat().st_size for path in weights) <= 40e6


@pytest.mark.parametrize(
    "override",
    [
        ["MODEL.ONCE.GUIDED_HEAD.CONV_DIM", 24],
        ["MODEL.ONCE.GUIDED_HEAD.DILATIONS", [1, 2]],
        ["MODEL.ONCE.GUIDED_HEAD.DILATIONS", [1] * 8],
        ["MODEL.DINOV2.OUT_FEATURES", ["block4", "block8", "block11"]],
        ["MODEL.ONCE.CODE_FEATURE", "block8"],
    ],
)
def test_detector_weights_mismatching_config_raise(override):
    name = "once_guided_s" if "GUIDED_HEAD" in override[0] or "CODE_FEATURE" in override[0] else "once_dinov2_s"
    cfg = model_zoo.get_config(name, trained=True)
    cfg.merge_from_list(override)
    with pytest.raises(ModelError, match=f"{name}.safetensors"):
        Detector(cfg)


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_detector_missing_damaged_or_executable_weights_raise(tmp_path):
    cfg = model_zoo.get_config("once_dinov2_s")
    (tmp_path / "cut.safetensors").write_bytes(Path(model_zoo.get_checkpoint_url("once_dinov2_s")).read_bytes()[:9999])
    (tmp_path / "code.pkl").write_bytes(pickle.dumps(DirectoryCreator(tmp_path / "ran"), 2))
    torch.save({"other": torch.zeros(1)}, tmp_path / "other.pth")
    for name in ("absent.pth", "cut.safetensors", "code.pkl", "other.pth"):
        cfg.MODEL.WEIGHTS = str(tmp_path / name)
        with pytest.raises(ModelError, match=name):
            Detector(cfg)
    (tmp_path / "config.yaml").write_text(f"SEED: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']")
    with pytest.raises(ModelError, match="config.yaml"):
        load_config(tmp_path / "config.yaml")
    assert not (tmp_path / "ran").exists()


def test_detector_unknown_model_or_device_or_empty_weights_raise():
    with pytest.raises(ModelError, match="once_dinov2_s_base60"):
        Detector.load("once_dino")
    with pytest.raises(ModelError, match="abacus"):
        Detector.load(device="abacus")
    with pytest.raises(ModelError, match="MODEL.WEIGHTS"):
        Detector(model_zoo.get_config("Base-DINOv2"))


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_precision_is_bf16_only_where_native(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert get_backbone_dtype("auto", torch.device("cpu")) == dtype


@pytest.mark.slow
def test_detector_bf16_and_fp32_backbones_agree():
    results = []
    for precision in ("bf16", "fp32"):
        cfg = model_zoo.get_config("once_dinov2_s", trained=True)
        cfg.MODEL.ONCE.PRECISION = precision
        detector = Detector(cfg)
        detector.enroll("ball", make_examples("ball", [0]))
        results.append(detector.detect(make_scene(4)[0])[:2])
    assert results[0].scores.dtype == torch.float32
    assert (box_iou(*(instances.pred_boxes.tensor for instances in results)).amax(1) > 0.95).all()
    torch.testing.assert_close(results[0].scores, results[1].scores, atol=0.03, rtol=0)
