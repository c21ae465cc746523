"""The paper's feature extractor: a ResNet, then three transposed convolutions back to stride 4."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from .resnet import ResNetEncoder, get_batch_norm_class

_FEATURE = "deconv"


@BACKBONE_REGISTRY.register()
class ResNetDeconv(Backbone):
    """Gives one map, "deconv". The encoder's semantic channels, if it has any, come last in it."""

    @configurable
    def __init__(
        self,
        *,
        encoder: ResNetEncoder,
        dropout: float,
        context_dim: int,
        context_convs: int,
        deconv_dims: Sequence[int],
        out_channels: int,
        norm: Callable[[int], nn.Module],
    ):
        """
        Args:
            context_convs: residual 3x3 convolutions before upsampling. They do what a frozen encoder cannot learn.
            deconv_dims: the outputs of every transposed convolution but the last.
        """
        super().__init__()
        self.encoder = encoder
        self.identity, self.dtype = encoder.identity, encoder.dtype

        def build_block(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
            return nn.Sequential(convolution, norm(convolution.out_channels), nn.ReLU(inplace=True))

        width = context_dim if context_convs else encoder.channels
        self.dropout = nn.Dropout2d(dropout)
        self.reduce = build_block(nn.Conv2d(encoder.channels, width, 1, bias=False)) if context_convs else nn.Identity()
        self.context = nn.ModuleList(
            build_block(nn.Conv2d(width, width, 3, 1, 1, bias=False)) for _ in range(context_convs)
        )
        widths = [width, *deconv_dims, out_channels - len(encoder.semantic_axes)]
        self.decoder = nn.Sequential(
            *(build_block(nn.ConvTranspose2d(*w, 4, 2, 1, bias=False)) for w in pairwise(widths))
        )
        self.to(memory_format=torch.channels_last)

        self._out_features = [_FEATURE]
        self._out_feature_channels = {_FEATURE: out_channels}
        self._out_feature_strides = {_FEATURE: encoder.stride >> len(self.decoder)}

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        keys = cfg.MODEL.RESNET_DECONV
        return {
            "encoder": ResNetEncoder(cfg),
            "dropout": keys.DROPOUT,
            "context_dim": keys.CONTEXT_DIM,
            "context_convs": keys.CONTEXT_CONVS,
            "deconv_dims": keys.DECONV_DIMS,
            "out_channels": cfg.MODEL.ONCE.LINEAR_HEAD.CHANNELS,
            "norm": get_batch_norm_class(cfg),
        }

    @property
    def size_divisibility(self) -> int:
        return self.encoder.stride

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Normalized images [B, 3, H, W] to an fp32 map [B, D, H / 4, W / 4], channels-last in memory."""
        encoded = self.encoder(images)
        with self.encoder.autocast():
            maps = self.reduce(self.dropout(encoded))
            for convolution in self.context:
                maps = maps + convolution(maps)
            maps = self.decoder(maps).float()
        if len(self.encoder.semantic_axes):
            semantics = F.interpolate(self.encoder.semantics(encoded), maps.shape[2:], mode="bilinear")
            maps = torch.cat([maps, semantics], 1)
        return {_FEATURE: maps}
