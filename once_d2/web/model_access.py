"""Everything that the server needs of a Detector beyond its documented API."""

import hashlib
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import load, save

from once_d2.codes import ClassRecord
from once_d2.codes.class_file import compute_record_digest, lock_class_file
from once_d2.codes.records import pack_records, unpack_records
from once_d2.detector import Detector
from once_d2.inference.snapshot import Snapshot
from once_d2.results.objects import merge_labels
from once_d2.results.reports import create_report

__all__ = ["ClassRecord", "compute_record_digest", "lock_class_file"]


def serialize_record(record: ClassRecord) -> bytes:
    return save(pack_records({"base": record}, ""))


def deserialize_record(content: bytes) -> ClassRecord:
    return unpack_records(load(content))[0]["base"]


def detect_objects(snapshot: Snapshot, path: Path, threshold: float) -> list[dict]:
    """`Detector.detect_objects` for a snapshot, as the "detections" of an entry of detections.json."""
    objects = merge_labels(snapshot.detect(path, threshold, joint=True), len(snapshot.class_names))
    return create_report(objects, snapshot.class_names, snapshot.point_names)["detections"]


def get_backbone(detector: Detector) -> torch.nn.Module:
    """The module from normalized images [B, 3, H, W] to feature maps [B, D, h, w] by name."""
    return detector.model.backbone


def compute_backbone_digest(detector: Detector) -> str:
    """Differs between backbones that give different outputs."""
    backbone = detector.model.backbone
    settings = (backbone.identity, backbone.output_shape(), getattr(backbone, "dtype", None), detector.model.device)
    return _compute_module_digest(backbone, settings)


def compute_model_digest(detector: Detector) -> str:
    """Differs between models that give different detections for the same classes."""
    return _compute_module_digest(detector.model, (compute_backbone_digest(detector), vars(detector.predictor.mapper)))


def _compute_module_digest(module: torch.nn.Module, settings: object) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in chain(module.parameters(), module.buffers()):
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
