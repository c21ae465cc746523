"""Levels 2 to 4 of an ImageNet network from timm."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from once_d2.errors import ModelError

from .pretrained import create_timm_model, exclude_from_checkpoints, fold_batch_norms, make_optional_in_checkpoints

_STRIDES = (4, 8, 16)


class Levels(nn.Module):
    """BatchNorm keeps ImageNet's statistics, even when the weights are trained."""

    stride = _STRIDES[-1]

    def __init__(self, timm_name: str, *, frozen: bool, dtype: torch.dtype):
        import timm  # Slow to import, and needed only here.

        super().__init__()
        try:
            with torch.device("meta"):
                meta_model: Any = timm.create_model(timm_name, features_only=True)
            indices = [meta_model.feature_info.reduction().index(stride) for stride in _STRIDES]
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{timm_name!r} is not a timm model with maps at the strides {_STRIDES}.") from error
        trunk: Any = create_timm_model(timm_name, features_only=True, out_indices=indices, feature_cls="getter")
        self.channels: list[int] = trunk.feature_info.channels()
        if isinstance(trunk.model, timm.models.ResNet):
            fold_batch_norms(trunk.eval())
        self.trunk = trunk.eval().to(dtype if frozen else torch.float32, memory_format=torch.channels_last)
        self.trunk.requires_grad_(not frozen)
        (exclude_from_checkpoints if frozen else make_optional_in_checkpoints)(self, "trunk")

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        """Normalized images [B, 3, H, W] to the levels one after another, [B, sum(channels), H / 16, W / 16]."""
        levels = self.trunk(images.contiguous(memory_format=torch.channels_last))
        return torch.cat([F.avg_pool2d(maps, self.stride // s) for maps, s in zip(levels, _STRIDES, strict=True)], 1)
