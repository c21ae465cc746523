"""A cache of the frozen backbones' outputs, since most tests pass the same few images through them."""

import hashlib
import threading
from collections import OrderedDict

import torch
from torch.utils._pytree import tree_map

from once_d2.modeling import FrozenDINOv2
from once_d2.modeling.backbone.levels import Levels

MAX_ENTRIES = 128  # About 5 MB each.


def compute_digest(tensor):
    return hashlib.sha256(tensor.detach().cpu().contiguous().view(torch.uint8).numpy()).digest()


def identify_dinov2(backbone):
    return backbone.identity, backbone.dtype, type(backbone.trunk), *backbone.output_shape()


def identify_levels(backbone):
    """Return None for a trainable backbone, which must not be cached."""
    weights = next(backbone.parameters())
    return None if weights.requires_grad else compute_digest(weights)


class BackboneCache:
    def __init__(self):
        self.is_enabled = True
        self._outputs, self._lock = OrderedDict(), threading.Lock()

    def install(self, monkeypatch):
        for backbone_class, identify in [(FrozenDINOv2, identify_dinov2), (Levels, identify_levels)]:
            monkeypatch.setattr(backbone_class, "forward", self._wrap(backbone_class.forward, identify))

    def _wrap(self, forward, identify):
        def run_cached(backbone, images):
            if not self.is_enabled or torch.compiler.is_exporting() or not (identity := identify(backbone)):
                return forward(backbone, images)
            key = (
                identity,
                images.shape,
                images.device,
                torch.is_autocast_enabled(images.device.type),
                compute_digest(images),
            )
            with self._lock:
                output = self._outputs.pop(key, None)
            output = forward(backbone, images) if output is None else output
            with self._lock:
                self._outputs[key] = output
                if len(self._outputs) > MAX_ENTRIES:
                    self._outputs.popitem(last=False)
            return tree_map(torch.clone, output)

        return run_cached
