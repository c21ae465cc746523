"""An ImageNet ResNet from timm: the encoder of the paper's extractor and of its code generator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn import functional as F

from once_d2.utils.precision import autocast, get_backbone_dtype

from .pretrained import create_timm_model, exclude_from_checkpoints, fold_batch_norms


class _CpuSyncBatchNorm(NaiveSyncBatchNorm):
    def forward(self, maps: Tensor) -> Tensor:
        # Its variance is a difference of two means, which bf16 would lose.
        return super().forward(maps.float() if self.training and comm.get_world_size() > 1 else maps)


def get_batch_norm_class(cfg: CfgNode) -> Callable[..., nn.Module]:
    """Statistics are shared between processes, so that their number does not change the model."""
    return nn.SyncBatchNorm if torch.device(cfg.MODEL.DEVICE).type == "cuda" else _CpuSyncBatchNorm


class ResNetEncoder(nn.Module):
    stride = 32
    semantic_axes: Tensor  # [semantic_dim, channels]

    @configurable
    def __init__(
        self,
        *,
        timm_name: str,
        pretrained: bool,
        frozen: bool,
        semantic_dim: int,
        norm: Callable[..., nn.Module],
        dtype: torch.dtype,
    ):
        """
        Args:
            frozen: keep ImageNet's weights permanently. Checkpoints then leave them out.
            semantic_dim: the size of `semantics`.
        """
        super().__init__()
        self.identity = timm_name
        self.dtype = dtype
        trunk = create_timm_model(timm_name, pretrained=pretrained or frozen, norm_layer=norm)
        self.channels: int = trunk.num_features
        self.register_buffer("semantic_axes", _compute_principal_axes(trunk.fc.weight.detach(), semantic_dim))
        trunk.reset_classifier(0)
        if frozen:
            fold_batch_norms(trunk.eval())
            trunk.to(dtype).requires_grad_(False)
            exclude_from_checkpoints(self, "trunk")
        self.trunk = trunk.to(memory_format=torch.channels_last)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "timm_name": cfg.MODEL.RESNET_DECONV.NAME,
            "pretrained": not cfg.MODEL.WEIGHTS,
            "frozen": cfg.MODEL.RESNET_DECONV.FREEZE_ENCODER,
            "semantic_dim": cfg.MODEL.RESNET_DECONV.SEMANTIC_DIM,
            "norm": get_batch_norm_class(cfg),
            "dtype": get_backbone_dtype(cfg.MODEL.ONCE.PRECISION, torch.device(cfg.MODEL.DEVICE)),
        }

    def autocast(self) -> AbstractContextManager:
        return autocast(self.semantic_axes.device, self.dtype)

    def forward(self, images: Tensor) -> Tensor:
        """Normalized images [B, 3, H, W] to [B, channels, H / 32, W / 32]."""
        with self.autocast():
            return self.trunk.forward_features(images.contiguous(memory_format=torch.channels_last))

    def semantics(self, maps: Tensor) -> Tensor:
        """`forward`'s output to unit vectors [B, semantic_dim, H / 32, W / 32] that say what is around each cell."""
        smoothed = F.avg_pool2d(maps.float(), 3, 1, 1, count_include_pad=False)
        return F.normalize(F.conv2d(smoothed, self.semantic_axes[..., None, None]))


def _compute_principal_axes(classifier: Tensor, count: int) -> Tensor:
    """The directions [count, D] in which ImageNet's classes [1000, D] differ most."""
    if count == 0:
        return classifier[:0].clone()
    return torch.linalg.svd(classifier - classifier.mean(0), full_matrices=False).Vh[:count].contiguous()
