"""The first stage: each cell proposes a box and scores it, and one pass of refinement corrects the best."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from once_d2.structures.box_ops import compute_paired_iou
from once_d2.utils.tensor_fields import TensorFields

from ..localization.proposal_head import ProposalHead
from ..localization.refinement_head import BoxRefinementHead
from ..localization.size_features import convert_size_priors
from .image_encoder import NECK_DIM, ImageFeatures
from .layers import EMBEDDING_DIM, build_mlp, to_channels_last
from .responses import select_response_maps

ROI_FEATURE_DIM = 20
_CONV_DIM = 64
_DILATIONS = (1, 2, 4, 8, 1, 2, 4, 1)


@dataclass(frozen=True)
class DenseOutputs:
    logits: Tensor  # [P, H, W]
    boxes: Tensor  # [P, H, W, 4], inside the map
    features: Tensor  # [P, ROI_FEATURE_DIM, 2 H, 2 W], for the second stage
    embeddings: Tensor  # [P, EMBEDDING_DIM]: the class's embedding, updated with a summary of the image
    responses: Tensor  # [B, C, 4, H, W] and
    size_priors: Tensor  # [B, C, 2], as the `localization` networks take them


@dataclass(frozen=True, eq=False)
class Proposals(TensorFields):
    inputs: Tensor  # [P, R, 4]: the boxes that were given
    boxes: Tensor  # [P, R, 4], refined
    iou_logits: Tensor  # [P, R]: of the refined box's IoU with an instance
    agreements: Tensor  # [P, R]: the maximum, over cells, of the score times the IoU of its box with the refined one


class ProposalNetwork(nn.Module):
    """The localization networks, with the examples' similarity maps and the image's pixels as further inputs."""

    def __init__(self, map_count: int, cell_channels: int, level_count: int):
        super().__init__()
        self.locator = ProposalHead(cell_channels, _CONV_DIM, _DILATIONS)
        self.refiner = BoxRefinementHead(cell_channels, level_count, _CONV_DIM, 128)
        self.summary = build_mlp(2 * map_count, EMBEDDING_DIM, EMBEDDING_DIM)
        self.input = nn.Conv2d(map_count + NECK_DIM, _CONV_DIM, 1)
        self.block_biases = nn.Linear(EMBEDDING_DIM, len(_DILATIONS) * _CONV_DIM, bias=False)
        self.output = nn.Conv2d(map_count + NECK_DIM + _CONV_DIM, 4 * (ROI_FEATURE_DIM - 1), 1)
        for parameter in (*self.input.parameters(), self.block_biases.weight):
            nn.init.zeros_(parameter)

    def forward(self, image: ImageFeatures, class_maps: Tensor, embeddings: Tensor, priors: Tensor) -> DenseOutputs:
        """For class maps [P, map_count, H, W], embeddings [P, EMBEDDING_DIM] and size priors [P, 8]."""
        batch_size, (height, width) = image.neck.shape[0], class_maps.shape[2:]
        embeddings = embeddings + self.summary(torch.cat([class_maps.mean((2, 3)), class_maps.amax((2, 3))], 1))
        necks = image.neck[:, None].expand(-1, class_maps.shape[0] // batch_size, -1, -1, -1).flatten(0, 1)
        inputs = to_channels_last(torch.cat([class_maps, necks], 1))
        responses = select_response_maps(class_maps).unflatten(0, (batch_size, -1))
        size_priors = convert_size_priors(priors).unflatten(0, (batch_size, -1))
        logits, boxes, hidden = self.locator(
            image.cell_features, responses, size_priors, self.input(inputs), self.block_biases(embeddings)
        )
        logits = logits.reshape(-1, height, width)
        # Detached, since the later stages' noisier gradients otherwise slow the box regression's training.
        features = F.pixel_shuffle(self.output(torch.cat([inputs, hidden.detach()], 1)), 2)
        features = torch.cat([F.interpolate(logits.detach()[:, None], scale_factor=2.0) / 3, features], 1)
        boxes = clip_boxes(boxes, height, width).reshape(-1, height, width, 4)
        return DenseOutputs(logits, boxes, features, embeddings, responses, size_priors)

    def refine_boxes(self, image: ImageFeatures, dense: DenseOutputs, boxes: Tensor) -> Proposals:
        """For boxes [P, R, 4]."""
        batch_size, class_count = dense.size_priors.shape[:2]
        classes = torch.arange(class_count, device=boxes.device)[None, :, None].expand(batch_size, -1, boxes.shape[1])
        refined, iou_logits = self.refiner(
            image.cell_features,
            image.get_directions(),
            dense.responses,
            boxes.reshape(batch_size, -1, 4),
            classes.flatten(1),
            dense.size_priors,
        )
        refined = clip_boxes(refined.reshape(boxes.shape), image.maps.height, image.maps.width)
        ious = compute_paired_iou(refined.detach()[:, :, None], dense.boxes.detach().flatten(1, 2)[:, None])
        agreements = (ious * dense.logits.detach().flatten(1).sigmoid()[:, None]).amax(2)
        return Proposals(boxes, refined, iou_logits.reshape(boxes.shape[:2]), agreements)


def clip_boxes(boxes: Tensor, height: float, width: float) -> Tensor:
    """Boxes [..., 4] inside the map, with sides of at least 0.1 cells."""
    x0, y0 = boxes[..., 0].clamp(min=0).clamp(max=width - 0.1), boxes[..., 1].clamp(min=0).clamp(max=height - 0.1)
    x1, y1 = boxes[..., 2].clamp(max=width).maximum(x0 + 0.1), boxes[..., 3].clamp(max=height).maximum(y0 + 0.1)
    return torch.stack([x0, y0, x1, y1], -1)
