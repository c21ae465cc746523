"""Corrupted backbone weights and compiled-cache entries are detected."""

import hashlib
import os

import pytest
import torch

from once_d2.errors import ModelError
from once_d2.modeling.backbone import compiled_cache, runtime
from once_d2.modeling.backbone.hub import PINS, fetch_pinned_weights
from once_d2.modeling.backbone.pretrained import create_timm_model

pytestmark = pytest.mark.usefixtures("without_backbone_cache")

NAME = "resnet18.a1_in1k"
CORRUPTIONS = {
    "zeroed": lambda content: content[: len(content) // 2] + bytes(64) + content[len(content) // 2 + 64 :],
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
}


@pytest.fixture(scope="module")
def weights():
    return fetch_pinned_weights(f"timm/{NAME}").read_bytes()


@pytest.fixture
def fill_offline_cache(weights, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def fill_cache(content, revision, name=NAME):
        root = tmp_path / f"models--timm--{name}"
        for directory in ("blobs", "refs", f"snapshots/{revision}"):
            (root / directory).mkdir(parents=True)
        (root / "refs/main").write_text(revision)
        (blob := root / "blobs" / hashlib.sha256(weights).hexdigest()).write_bytes(content)
        (root / f"snapshots/{revision}/model.safetensors").symlink_to(blob)

    return fill_cache


@pytest.mark.parametrize("revision", [PINS[f"timm/{NAME}"].revision, "a" * 40])
def test_pinned_weights_load_offline_from_any_revision(fill_offline_cache, weights, revision):
    fill_offline_cache(weights, revision)
    assert create_timm_model(NAME).num_features == 512


@pytest.mark.parametrize("name", [NAME, "resnet18.a2_in1k"])
@pytest.mark.parametrize("corruption", ["zeroed", "truncated"])
def test_corrupted_weights_error_names_file(fill_offline_cache, weights, name, corruption):
    fill_offline_cache(CORRUPTIONS[corruption](weights), "a" * 40, name)
    with pytest.raises(ModelError, match=f"model.safetensors is damaged.*hf download timm/{name}"):
        create_timm_model(name)


def test_compiled_network_damaged_cache_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    layer, inputs, programs = torch.nn.Linear(256, 256), torch.ones(1, 256), []

    def export_layer():
        programs.append(torch.export.export(layer, (inputs,)))
        return programs[-1]

    def check_network():
        runtime._SESSIONS[object()] = runtime._SESSIONS.pop(("layer", torch.float32, torch.get_num_threads()), None)
        (outputs,) = runtime.CompiledNetwork("layer", export_layer, torch.float32)(inputs)
        torch.testing.assert_close(outputs, layer(inputs), atol=1e-4, rtol=0)

    check_network()
    (path,) = tmp_path.glob("once_d2/compiled/*")
    for corruption in CORRUPTIONS.values():
        path.write_bytes(corruption(path.read_bytes()))
        check_network()
    check_network()
    assert len(programs) == 1 + len(CORRUPTIONS)


@pytest.mark.parametrize(("new_size", "expected"), [(96, {"a", "c", "new"}), (196, {"a", "new"}), (999, {"new"})])
def test_compiled_cache_over_limit_evicts_least_recently_used(tmp_path, monkeypatch, new_size, expected):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiled_cache, "MAX_CACHE_BYTES", 300)
    directory = tmp_path / "once_d2/compiled"
    for timestamp, name in enumerate("abc"):
        compiled_cache.write_cache_entry(name, bytes(96))  # 100 bytes with the checksum.
        os.utime(directory / name, (timestamp, timestamp))
    compiled_cache.read_cache_entry("a")
    compiled_cache.write_cache_entry("new", bytes(new_size))
    assert set(os.listdir(directory)) == expected
