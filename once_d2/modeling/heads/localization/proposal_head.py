"""For each class, every cell proposes a box and scores it."""

import math
from collections.abc import Sequence

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from once_d2.structures.box_ops import get_cell_centers

from . import RESPONSE_MAP_COUNT
from .size_features import SCALE_FEATURE_DIM, WINDOW_FEATURE_DIM, compute_scale_features, compute_window_features

_PRIOR_SCORE = 0.01
_MAX_LOG_DISTANCE = 6.0


def build_conv_block(in_channels: int, out_channels: int, *, stride: int = 1, dilation: int = 1) -> Conv2d:
    norm = nn.BatchNorm2d(out_channels)
    return Conv2d(in_channels, out_channels, 3, stride, dilation, dilation, bias=False, norm=norm, activation=F.relu_)


def make_zero_parameter(*shape: int) -> nn.Parameter:
    """For the size features, which then have no effect until the head is trained with size priors."""
    return nn.Parameter(torch.zeros(shape))


class ProposalHead(nn.Module):
    def __init__(self, image_channels: int, conv_dim: int, dilations: Sequence[int]):
        super().__init__()
        self.image_stem = nn.Conv2d(image_channels, conv_dim, 3, padding=1)
        self.class_stem = nn.Conv2d(RESPONSE_MAP_COUNT, conv_dim, 3, padding=1, bias=False)
        # With the dilation in the name, weights cannot be loaded under other dilations unnoticed.
        self.blocks = nn.ModuleDict(
            {f"conv{i}_dilation{d}": build_conv_block(conv_dim, conv_dim, dilation=d) for i, d in enumerate(dilations)}
        )
        self.predictor = Conv2d(conv_dim, 7, 1)
        nn.init.normal_(self.predictor.weight, std=0.01)
        self.predictor.bias.data = torch.tensor([math.log(_PRIOR_SCORE / (1 - _PRIOR_SCORE))] + [0.0] * 6)
        self.window_stem = make_zero_parameter(conv_dim, WINDOW_FEATURE_DIM, 3, 3)
        self.scale_biases = make_zero_parameter(len(dilations) * conv_dim, SCALE_FEATURE_DIM)

    def forward(
        self,
        image_maps: Tensor,
        class_maps: Tensor,
        size_priors: Tensor,
        stem_offsets: Tensor | float = 0.0,
        block_biases: Tensor | float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """
        Args:
            image_maps: [B, channels, H, W].
            class_maps: [B, C, RESPONSE_MAP_COUNT, H, W].
            size_priors: [B, C, 2].
            stem_offsets: [B * C, conv_dim, H, W], added to the first layer's output.
            block_biases: [B * C, blocks * conv_dim], added to the blocks' inputs.

        Returns:
            Logits [B, C, H * W], boxes [B, C, H * W, 4], and the last block's output [B * C, conv_dim, H, W].
        """
        batch, classes, _, height, width = class_maps.shape
        maps = torch.cat([class_maps, compute_window_features(class_maps[:, :, -1], size_priors)], 2).flatten(0, 1)
        stem = torch.cat([self.class_stem.weight, self.window_stem], 1)
        per_class = F.conv2d(maps.contiguous(memory_format=torch.channels_last), stem, padding=1)
        x = (per_class.unflatten(0, (batch, classes)) + self.image_stem(image_maps)[:, None]).flatten(0, 1)
        x = (x + stem_offsets).contiguous(memory_format=torch.channels_last).relu()
        biases = F.linear(compute_scale_features(size_priors).flatten(0, 1), self.scale_biases) + block_biases
        for block, bias in zip(self.blocks.values(), biases.chunk(len(self.blocks), 1), strict=True):
            x = x + block(x + bias[..., None, None])
        outputs = self.predictor(x).float().permute(0, 2, 3, 1).reshape(batch, classes, height * width, 7)
        logits, shifts, log_distances = outputs.split([1, 2, 4], -1)
        # The shift lets a cell find a small box that does not hold the cell's center.
        origins = get_cell_centers(height, width, x.device) + 0.5 * shifts.tanh()
        distances = log_distances.clamp(max=_MAX_LOG_DISTANCE).exp()
        return logits[..., 0], torch.cat([origins - distances[..., :2], origins + distances[..., 2:]], -1), x
