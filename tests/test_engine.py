"""The optimizer's precision and gradient clipping, and checkpoints on a full disk."""

import os

import pytest
import torch

from once_d2 import model_zoo
from once_d2.checkpoint import OnceCheckpointer
from once_d2.engine.muon import Muon
from once_d2.engine.optimizer import build_optimizer
from once_d2.errors import ModelError


@pytest.mark.parametrize(("has_bf16", "expected"), [(False, torch.float32), (True, torch.bfloat16)])
def test_muon_step_uses_bf16_only_where_native(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    weights, dtypes, addmm = torch.ones(16, 16, requires_grad=True), set(), torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *args, **kwargs: dtypes.add(args[1].dtype) or addmm(*args, **kwargs))
    weights.grad = torch.eye(16)
    Muon([weights], 0.1).step()
    assert dtypes == {expected}
    assert (weights.diagonal() < 1).all()


def test_checkpointer_save_on_full_disk_keeps_earlier_checkpoint(tmp_path, monkeypatch):
    checkpointer = OnceCheckpointer(torch.nn.Linear(2, 2), str(tmp_path))
    checkpointer.save("model", iteration=1)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        checkpointer.save("model", iteration=2)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert sorted(before) == ["last_checkpoint", "model.pth"]


def clip_gradients(cfg):
    """Return the gradients (30, 40, 120) of a weight and its bias, as the optimizer's step leaves them."""
    layer = torch.nn.Linear(2, 1)
    layer.weight.grad, layer.bias.grad = torch.tensor([[30.0, 40]]), torch.tensor([120.0])
    build_optimizer(cfg, layer).step()
    return [*layer.weight.grad[0].tolist(), layer.bias.grad.item()]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [30 / 26, 40 / 26, 120 / 26]),
        ({"FULL_MODEL": False}, [3, 4, 5]),
        ({"FULL_MODEL": False, "CLIP_TYPE": "value"}, [5, 5, 5]),
        ({"ENABLED": False}, [30, 40, 120]),
    ],
)
@pytest.mark.parametrize("config_name", ["Base-Guided", "Base-DINOv2"])
def test_build_optimizer_clips_by_clip_type_and_by_global_norm_in_shipped_configs(config_name, keys, expected):
    cfg = model_zoo.get_config(config_name)
    cfg.SOLVER.CLIP_GRADIENTS.update(keys)
    assert clip_gradients(cfg) == pytest.approx(expected)


def test_build_optimizer_with_full_model_value_clipping_raises():
    cfg = model_zoo.get_config("Base-DINOv2")
    cfg.SOLVER.CLIP_GRADIENTS.CLIP_TYPE = "value"
    with pytest.raises(ModelError, match="FULL_MODEL.*'value'"):
        clip_gradients(cfg)


@pytest.mark.parametrize(
    "name", ["Base-Guided", "Base-DINOv2", *(name for name in model_zoo.list_models() if "base60" in name)]
)
def test_base_and_base60_configs_disallow_model_labels(name):
    assert not model_zoo.get_config(name).DATASETS.ALLOW_MODEL_LABELS
