"""The second stage: one network refines a box, and another scores it against each example."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from once_d2.codes.descriptors import (
    LAYOUT_SIZE,
    PART_COUNT,
    PIXEL_LAYOUT_COUNT,
    REGION_SCALE,
    Appearance,
    average_parts,
    compute_appearance,
    compute_part_weights,
    pool_parts,
)
from once_d2.codes.resampling import compute_bin_weights, scale_boxes
from once_d2.utils.precision import disable_autocast

from .exemplar_code import ExemplarCode
from .image_encoder import ImageFeatures
from .layers import EMBEDDING_DIM, ResidualBlock, build_mlp, to_channels_last
from .matching import compare_templates, compute_chroma_gaps, get_kernel_count, get_similarity_count, make_templates
from .proposal_network import ROI_FEATURE_DIM, DenseOutputs, Proposals, clip_boxes
from .responses import CODE_MAP_COUNT

_BOX_FEATURE_DIM = 192
_PAIR_DIM = 48
_PRIOR_LOGIT = -2.0


@dataclass(frozen=True)
class BoxOutputs:
    inputs: Tensor  # [P, R, 4]: the boxes that were given
    boxes: Tensor  # [P, R, 4], refined
    prior_scores: Tensor  # [P, R, 2]: from the first stage's scores
    features: Tensor  # [P, R, _BOX_FEATURE_DIM]
    embeddings: Tensor  # [P, R, EMBEDDING_DIM]: of the class and the box's size
    appearance: Appearance  # [P, R], of the given boxes


class BoxNetwork(nn.Module):
    """Sees a box's pixels and layouts beside the mean layouts of the class's examples."""

    def __init__(self, level_count: int):
        super().__init__()
        layout_count = level_count + PIXEL_LAYOUT_COUNT
        self.geometry = build_mlp(8, 64, EMBEDDING_DIM)
        self.pixels = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU())
        self.input = nn.Conv2d(32 + ROI_FEATURE_DIM + 2 * layout_count + 1, 48, 1)
        self.class_input = nn.Conv2d(2 * layout_count, 48, 1)
        self.positions = nn.Parameter(torch.zeros(48 * LAYOUT_SIZE**2))
        self.blocks = nn.ModuleList([ResidualBlock(48), ResidualBlock(80), ResidualBlock(96)])
        self.downsample = nn.ModuleList([nn.Conv2d(48, 80, 3, 2, 1), nn.Conv2d(80, 96, 3, 2, 1), nn.Identity()])
        self.flatten = nn.Linear(96 * 9, _BOX_FEATURE_DIM)
        self.predictor = build_mlp(_BOX_FEATURE_DIM + EMBEDDING_DIM, 192, 4)

    def forward(
        self, image: ImageFeatures, dense: DenseOutputs, code: ExemplarCode, log_sizes: Tensor, proposals: Proposals
    ) -> BoxOutputs:
        """For proposals [P, R] of classes whose expected log width and height in cells are `log_sizes` [P, 2]."""
        boxes = proposals.boxes.detach()
        prior_scores = torch.stack([(proposals.agreements + 0.01).log() + 1, proposals.iou_logits.detach()], -1) / 2
        pair_count, box_count = boxes.shape[:2]
        appearance, pixels = compute_appearance(image.maps, boxes.reshape(image.norms.shape[0], -1, 4))
        appearance = appearance.map_tensors(lambda values: values.reshape(pair_count, box_count, *values.shape[2:]))
        residuals = appearance.log_sizes - log_sizes[:, None]
        geometry = torch.cat([appearance.log_sizes - 1.5, residuals.clamp(-3, 3), 2 * (4 * residuals).tanh()], -1)
        embeddings = dense.embeddings[:, None] + self.geometry(torch.cat([geometry, prior_scores], -1))

        rows, columns = compute_bin_weights(
            2 * scale_boxes(boxes, REGION_SCALE), LAYOUT_SIZE, *dense.features.shape[2:]
        )
        by_row = rows.flatten(1, 2) @ dense.features.permute(0, 2, 3, 1).flatten(2)
        crops = columns[:, :, None] @ by_row.reshape(pair_count, box_count, LAYOUT_SIZE, -1, ROI_FEATURE_DIM)
        is_inside = (rows.sum(-1)[..., None] * columns.sum(-1)[..., None, :])[:, :, None]
        mean_layouts = code.templates.appearance.layouts[:, :1]
        errors = (appearance.layouts - mean_layouts).abs() * code.has_positives.view(-1, 1, 1, 1, 1)
        maps = torch.cat([appearance.layouts, errors, is_inside], 2).permute(0, 1, 3, 4, 2).to(crops.dtype)
        pixels = self.pixels(to_channels_last(pixels.flatten(0, 1))).permute(0, 2, 3, 1)
        hidden = self.input(torch.cat([pixels, crops.flatten(0, 1), maps.flatten(0, 1)], -1).permute(0, 3, 1, 2))
        shared = self.class_input(torch.cat([mean_layouts[:, 0], code.layout_deviations], 1))
        shared = (shared + self.positions.view(48, LAYOUT_SIZE, LAYOUT_SIZE)).to(hidden.dtype).permute(0, 2, 3, 1)
        hidden = hidden.permute(0, 2, 3, 1).reshape(pair_count, box_count, *shared.shape[1:]) + shared[:, None]
        hidden = hidden.flatten(0, 1).permute(0, 3, 1, 2)
        for block, downsample in zip(self.blocks, self.downsample, strict=True):
            hidden = downsample(block(hidden, embeddings.flatten(0, 1)))
        features = F.gelu(self.flatten(hidden.permute(0, 2, 3, 1).flatten(1))).reshape(pair_count, box_count, -1)

        outputs = self.predictor(torch.cat([features, embeddings], -1)).float()
        shifts = 0.5 * (0.3 * outputs).tanh() * appearance.log_sizes.exp().repeat(1, 1, 2)
        refined = clip_boxes(boxes + shifts, image.maps.height, image.maps.width)
        return BoxOutputs(boxes, refined, prior_scores, features, embeddings, appearance)


class ScoreNetwork(nn.Module):
    """Encodes each (box, example) pair, and pools over the positives and over the negatives."""

    def __init__(self, level_count: int):
        super().__init__()
        similarity_count = get_similarity_count(level_count)
        self.pair_input = nn.Linear(similarity_count, 64)
        self.pair_film = nn.Linear(EMBEDDING_DIM, 2 * 64)
        self.pair_output = nn.Linear(64, _PAIR_DIM + 1)
        box_dim = similarity_count + 4 * get_kernel_count(level_count) + (CODE_MAP_COUNT * 4 + level_count) + 1
        self.match = build_mlp(5 * _PAIR_DIM + box_dim + EMBEDDING_DIM, 192, 128)
        self.predictor = build_mlp(128 + _BOX_FEATURE_DIM, 192, 96, 2)
        self.shortcut = nn.Linear(3, 2, bias=False)

    def forward(self, image: ImageFeatures, code_maps: Tensor, code: ExemplarCode, outputs: BoxOutputs) -> Tensor:
        """Logits [P, R, 2]: that the refined box has IoU ≥ 0.5 with an instance; and of 2 (IoU - 0.5), given that."""
        similarities, box_features = _match_boxes(image, code_maps, code, outputs)
        scale, shift = self.pair_film(outputs.embeddings)[:, :, None].chunk(2, -1)
        pairs = self.pair_output(F.relu(self.pair_input(similarities) * (1 + scale.tanh()) + shift))
        attention, pairs = pairs[..., :1], F.relu(pairs[..., 1:])
        is_positive, is_negative = ((code.labels == label)[:, None, :, None].to(pairs.dtype) for label in (1, -1))
        pooled = [(pairs * is_positive).sum(2) / is_positive.sum(2).clamp(min=1)]
        for mask in (is_positive, is_negative):
            weights = (attention + 1e4 * (mask - 1)).softmax(2) * mask
            pooled += [(pairs * mask).amax(2), (pairs * weights).sum(2)]
        matched = self.match(torch.cat([*pooled, box_features, outputs.embeddings], -1))
        gaps = compute_chroma_gaps(
            outputs.appearance, code.templates.appearance.map_tensors(lambda values: values[:, 1:]), code.labels
        )
        logits = self.predictor(torch.cat([matched, outputs.features], -1))
        logits = logits + self.shortcut(torch.cat([outputs.prior_scores, 10 * gaps[..., None]], -1))
        return torch.stack([logits[..., 0] + _PRIOR_LOGIT, logits[..., 1]], -1).float()


@torch.no_grad()
@disable_autocast
def _match_boxes(
    image: ImageFeatures, code_maps: Tensor, code: ExemplarCode, outputs: BoxOutputs
) -> tuple[Tensor, Tensor]:
    """The similarities [P, R, J, S] of each (box, example) pair, and the features [P, R, K] that each box has once."""
    (pair_count, box_count), (batch_size, level_count) = outputs.inputs.shape[:2], image.norms.shape[:2]
    weights = compute_part_weights(outputs.inputs.reshape(batch_size, -1, 4), image.maps.height, image.maps.width)
    parts = pool_parts(image.whitened, weights).reshape(pair_count, box_count, level_count, PART_COUNT, -1)
    parts = parts.transpose(1, 2)
    similarities, kernels = compare_templates(make_templates(parts, outputs.appearance, code.context), code.templates)
    kernels = kernels[..., 1:]
    nearest = [(kernels + 1).mul((code.labels == label).float()[:, None, None]).amax(-1) for label in (1, -1)]

    responses = weights.reshape(pair_count, box_count * PART_COUNT, -1) @ code_maps.transpose(1, 2)
    responses = responses.reshape(pair_count, box_count, PART_COUNT, CODE_MAP_COUNT)
    mean_responses, norms = average_parts(responses), average_parts(parts).norm(dim=-1).transpose(1, 2) + 0.1
    negative_counts = (code.labels < 0).float().sum(1).clamp(max=24)
    box_features = [
        similarities[:, :, 0] * code.has_positives[:, None, None],
        2 * (kernels @ code.coefficients).transpose(1, 2).flatten(2),
        2 * (torch.cat(nearest, 1).transpose(1, 2) - 1).clamp(min=-0.25),
        mean_responses,
        mean_responses * 6 / norms[..., -1:],
        responses[:, :, :9].amax(2),
        responses[:, :, 9],
        norms.log() - 1.5,
        (negative_counts + 1).log()[:, None, None].expand(-1, box_count, 1) / 2,
    ]
    return similarities[:, :, 1:], torch.cat(box_features, -1)
