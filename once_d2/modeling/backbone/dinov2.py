"""A frozen DINOv2 backbone as a detectron2 backbone."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor
from torch.export import Dim, ExportedProgram

from once_d2.utils.precision import get_backbone_dtype

from .hub import PINS
from .pretrained import exclude_from_checkpoints
from .runtime import CompiledNetwork, uses_openvino
from .vit import PatchTokens

_PATCH = 14


@BACKBONE_REGISTRY.register()
class FrozenDINOv2(Backbone):
    """Gives the normed patch tokens of the chosen blocks as "block0", "block1", ...

    The backbone comes from timm and never changes, so checkpoints leave it out.
    """

    trunk: PatchTokens | CompiledNetwork

    @configurable
    def __init__(
        self, *, timm_name: str, out_features: Sequence[str], dtype: torch.dtype, device: torch.device, compiled: bool
    ):
        super().__init__()
        self.identity, self.dtype = timm_name, dtype
        blocks = sorted(int(name.removeprefix("block")) for name in out_features)
        self._out_features = [f"block{index}" for index in blocks]
        if compiled:
            pin = PINS.get(f"timm/{timm_name}")
            key = f"{timm_name} {pin} {blocks} {Path(inspect.getfile(PatchTokens)).read_text()}"
            self.trunk = CompiledNetwork(key, lambda: _export_program(PatchTokens(timm_name, blocks)), dtype)
        else:
            # PyTorch's fused CPU attention gains nothing from bf16; two plain products take half its time.
            fused = device.type != "cpu" or dtype != torch.bfloat16
            self.trunk = PatchTokens(timm_name, blocks, fused_attention=fused).to(dtype)
        self.eval()
        self._out_feature_channels = dict.fromkeys(self._out_features, self.trunk.channels)
        self._out_feature_strides = dict.fromkeys(self._out_features, _PATCH)
        exclude_from_checkpoints(self, "trunk")

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        device = torch.device(cfg.MODEL.DEVICE)
        return {
            "timm_name": cfg.MODEL.DINOV2.NAME,
            "out_features": cfg.MODEL.DINOV2.OUT_FEATURES,
            "dtype": get_backbone_dtype(cfg.MODEL.ONCE.PRECISION, device, frozen=True),
            "device": device,
            "compiled": uses_openvino(cfg.MODEL.ONCE.RUNTIME, device),
        }

    @property
    def size_divisibility(self) -> int:
        return _PATCH

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Normalized images [B, 3, H, W] to fp32 maps [B, D, H / 14, W / 14], channels-last in memory."""
        batch, _, height, width = images.shape
        shape = (batch, height // _PATCH, width // _PATCH, self.trunk.channels)
        maps = [tokens.reshape(shape).permute(0, 3, 1, 2) for tokens in self.trunk(images)]
        return dict(zip(self._out_features, maps, strict=True))


def _export_program(network: PatchTokens) -> ExportedProgram:
    """With a dynamic batch size, height and width."""
    images = torch.zeros(2, 3, 3 * _PATCH, 4 * _PATCH)
    return torch.export.export(network, (images,), dynamic_shapes=[dict.fromkeys((0, 2, 3), Dim.DYNAMIC)])
