"""Refines one box from a crop around it, and predicts the resulting IoU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from once_d2.codes.space import compute_pooling_weights

from . import RESPONSE_MAP_COUNT
from .proposal_head import build_conv_block, make_zero_parameter
from .size_features import RESIDUAL_FEATURE_DIM, compute_size_residuals

_CROP_SIZE = 12
_CROP_EXTENT = 1.7  # In box sizes.
_MAX_SHIFT = 0.45  # Of an edge, in box sizes. Below 0.5, so that sides stay positive.


class BoxRefinementHead(nn.Module):
    def __init__(self, image_channels: int, levels: int, conv_dim: int, fc_dim: int):
        super().__init__()
        self.convs = nn.Sequential(
            build_conv_block(image_channels + RESPONSE_MAP_COUNT + levels + 1, conv_dim),
            build_conv_block(conv_dim, conv_dim, stride=2),
            build_conv_block(conv_dim, conv_dim),
            build_conv_block(conv_dim, conv_dim),
        )
        self.hidden = nn.Linear(conv_dim * (_CROP_SIZE // 2) ** 2 + 2, fc_dim)
        self.predictor = nn.Linear(fc_dim, 5)
        nn.init.normal_(self.predictor.weight, std=0.001)
        nn.init.zeros_(self.predictor.bias)
        self.early_gap_biases = make_zero_parameter(conv_dim, RESIDUAL_FEATURE_DIM)
        self.late_gap_biases = make_zero_parameter(fc_dim, RESIDUAL_FEATURE_DIM)

    def forward(
        self,
        image_maps: Tensor,
        directions: Sequence[Tensor],
        class_maps: Tensor,
        boxes: Tensor,
        classes: Tensor,
        size_priors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """
        Args:
            image_maps: [B, channels, H, W].
            directions: as for `CellEncoder`.
            class_maps: [B, C, RESPONSE_MAP_COUNT, H, W].
            boxes: [B, N, 4].
            classes: [B, N], indexing C.
            size_priors: [B, C, 2].

        Returns:
            The corrected boxes [B, N, 4], and the logits [B, N] of their IoU with the object.
        """
        height, width = class_maps.shape[-2:]
        columns = _compute_sampling_weights(boxes[..., 0], boxes[..., 2], width)
        rows = _compute_sampling_weights(boxes[..., 1], boxes[..., 3], height)
        images = torch.arange(boxes.shape[0], device=boxes.device)[:, None]
        box_class_maps = class_maps[images, classes]
        size_residuals = compute_size_residuals(boxes.flatten(0, 1), size_priors[images, classes].flatten(0, 1))
        inside_image = torch.ones_like(box_class_maps[:, :, :1])
        box_maps = torch.cat([box_class_maps, _compute_self_similarities(directions, boxes), inside_image], 2)

        # Bilinear crops as two matrix products: many times faster than ROIAlign on a CPU.
        shared_crops = torch.einsum("bnyh,bchw->bnywc", rows, image_maps)
        box_crops = torch.einsum("bnyh,bnchw->bnywc", rows, box_maps)
        crops = torch.einsum("bnxw,bnywc->bnyxc", columns, torch.cat([shared_crops, box_crops], -1))
        x = self.convs[0](crops.flatten(0, 1).contiguous().permute(0, 3, 1, 2))
        x = self.convs[1:](x + F.linear(size_residuals, self.early_gap_biases)[..., None, None])

        sizes = boxes[..., 2:] - boxes[..., :2]
        x = torch.cat([x.permute(0, 2, 3, 1).flatten(1), sizes.flatten(0, 1).clamp(min=0.1).log()], 1)
        x = self.hidden(x) + F.linear(size_residuals, self.late_gap_biases)
        outputs = self.predictor(x.relu()).float().unflatten(0, boxes.shape[:2])
        return boxes + _MAX_SHIFT * outputs[..., :4].tanh() * sizes.tile(2), outputs[..., 4]


def _compute_self_similarities(directions: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Return each cell's similarity to each box's mean cell, [B, N, levels, H, W], which shows the object's extent."""
    grid = directions[0].shape[1:3]
    weights = compute_pooling_weights(boxes, *grid)
    levels = (level.flatten(1, 2) for level in directions)
    similarities = [F.normalize(weights @ cells, dim=-1) @ cells.transpose(1, 2) for cells in levels]
    return 4 * torch.stack(similarities, 2).unflatten(-1, grid) - 2


def _compute_sampling_weights(low: Tensor, high: Tensor, size: int) -> Tensor:
    """Weights [..., _CROP_SIZE, size] that resample one axis around the span low..high, antialiased; 0 off the map."""
    step = ((high - low) * _CROP_EXTENT / _CROP_SIZE)[..., None]
    samples = (low + high)[..., None] / 2 + step * (torch.arange(_CROP_SIZE, device=low.device) - (_CROP_SIZE - 1) / 2)
    distances = (samples[..., None] - (torch.arange(size, device=low.device) + 0.5)).abs()
    radius = step.clamp(min=1)[..., None]
    return (1 - distances / radius).clamp(min=0) / radius
