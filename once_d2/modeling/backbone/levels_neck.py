"""The article's feature extractor: a backbone's lower levels, a light neck, and class and box sub-networks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from once_d2.utils.precision import autocast, get_backbone_dtype

from .levels import Levels
from .resnet import get_batch_norm_class

_SHARED, _CELLS = "shared", "cells"
_SUBNETWORK_DILATIONS = (1, 2)
_SEMANTIC_PENALTY = 3.0  # Added to the variance along each axis before whitening; every channel has variance 1.

Norm = Callable[..., nn.Module]


class _SeparableBlock(nn.Sequential):
    """A residual depthwise and pointwise convolution."""

    def __init__(self, channels: int, dilation: int, norm: Norm):
        depthwise = nn.Conv2d(channels, channels, 3, 1, dilation, dilation, groups=channels, bias=False)
        super().__init__(depthwise, *_build_pointwise_layers(channels, channels, norm), nn.ReLU())

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def _build_pointwise_layers(in_channels: int, out_channels: int, norm: Norm) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, 1, bias=False), norm(out_channels)]


class Subnetworks(nn.Module):
    """Makes "cells" from "shared". This is what adaptation trains."""

    def __init__(self, neck_dim: int, learned_dim: int, box_dim: int, norm: Norm, dtype: torch.dtype):
        super().__init__()
        self.neck_dim, self.dtype = neck_dim, dtype
        self.classes, self.boxes = (
            nn.Sequential(
                *(_SeparableBlock(neck_dim, d, norm) for d in _SUBNETWORK_DILATIONS),
                *_build_pointwise_layers(neck_dim, n, norm),
            )
            for n in (learned_dim, box_dim)
        )

    def forward(self, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        neck, semantics = features[_SHARED].tensor_split([self.neck_dim], 1)
        with autocast(neck.device, self.dtype):
            neck = neck.to(self.dtype).contiguous(memory_format=torch.channels_last)
            learned, boxes = self.classes(neck), self.boxes(neck)
        classes = F.normalize(torch.cat([F.normalize(learned.float()), semantics], 1))
        return {_SHARED: features[_SHARED], _CELLS: torch.cat([classes, F.normalize(boxes.float())], 1)}


@BACKBONE_REGISTRY.register()
class LevelsNeck(Backbone):
    """Its map "cells" holds the class features and then the box features, each of unit length.

    Some of the class features are a fixed projection of the backbone's level 4. Those learned on a few base classes
    say where an object's center is, but little of what a novel one is.
    """

    semantic_axes: Tensor  # [semantic_dim, level 4's channels]

    @configurable
    def __init__(
        self,
        *,
        levels: Levels,
        identity: str,
        dropout: float,
        neck_dim: int,
        dilations: Sequence[int],
        class_dim: int,
        semantic_dim: int,
        box_dim: int,
        norm: Norm,
        dtype: torch.dtype,
    ):
        super().__init__()
        self.levels, self.identity, self.dtype = levels, identity, dtype
        self.standardise = norm(sum(levels.channels), affine=False)
        self.neck = nn.Sequential(
            nn.Dropout2d(dropout),
            *_build_pointwise_layers(sum(levels.channels), neck_dim, norm),
            nn.ReLU(),
            *(_SeparableBlock(neck_dim, dilation, norm) for dilation in dilations),
        )
        semantic_dim = min(semantic_dim, levels.channels[-1])
        self.register_buffer("semantic_axes", torch.randn(semantic_dim, levels.channels[-1]))
        self.subnetworks = Subnetworks(neck_dim, class_dim - semantic_dim, box_dim, norm, dtype)
        self.to(memory_format=torch.channels_last)

        self._out_features = [_SHARED, _CELLS]
        self._out_feature_channels = {_SHARED: neck_dim + semantic_dim, _CELLS: class_dim + box_dim}
        self._out_feature_strides = dict.fromkeys(self._out_features, levels.stride)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        keys, dtype = (
            cfg.MODEL.LEVELS_NECK,
            get_backbone_dtype(cfg.MODEL.ONCE.PRECISION, torch.device(cfg.MODEL.DEVICE)),
        )
        return {
            "levels": Levels(keys.NAME, frozen=keys.FREEZE_TRUNK, dtype=dtype),
            "identity": keys.NAME,
            "dropout": keys.DROPOUT,
            "neck_dim": keys.NECK_DIM,
            "dilations": keys.DILATIONS,
            "class_dim": keys.CLASS_DIM,
            "semantic_dim": keys.SEMANTIC_DIM,
            "box_dim": keys.BOX_DIM,
            "norm": get_batch_norm_class(cfg),
            "dtype": dtype,
        }

    @property
    def size_divisibility(self) -> int:
        return self.levels.stride

    @torch.no_grad()
    def fit_semantics(self, batches: Iterable[Tensor]) -> None:
        """Project on the principal axes of level 4 in these normalized images [B, 3, H, W]. Until then, at random."""
        count, channels = self.semantic_axes.shape
        with autocast(self.semantic_axes.device, self.dtype):
            cells = torch.cat(
                [self.levels(images)[:, -channels:, ::2, ::2].movedim(1, 0).flatten(1) for images in batches], 1
            )
        variances, axes = torch.linalg.eigh(cells.double().corrcoef().nan_to_num())
        self.semantic_axes.copy_((axes / (variances + _SEMANTIC_PENALTY).sqrt()).T.flip(0)[:count])

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Normalized images [B, 3, H, W] to fp32 maps [B, D, H / 16, W / 16]."""
        with autocast(images.device, self.dtype):
            levels = self.standardise(self.levels(images))
            neck = self.neck(levels)
            top = levels[:, -self.semantic_axes.shape[1] :].permute(0, 2, 3, 1)
            semantics = F.linear(top, self.semantic_axes).permute(0, 3, 1, 2)
        semantics = F.normalize(F.avg_pool2d(semantics.float(), 3, 1, 1, count_include_pad=False))
        return self.subnetworks({_SHARED: torch.cat([neck.float(), semantics], 1)})
