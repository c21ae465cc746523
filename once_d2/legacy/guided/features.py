"""The guided head's input features. Most are similarities, which generalize to classes that were not trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from once_d2.codes.space import FeatureStatistics, compute_pooling_weights, normalize_cells
from once_d2.modeling.heads.localization.cell_encoder import CellEncoder

NUM_FILTERS = 3
SIMILARITY_FILTER = 1  # The middle filter is the most discriminative.

_PEAK_RESPONSE = 1.4  # An instance's typical maximum response; its mean response is 1.


@dataclass(frozen=True)
class GuidedImageFeatures:
    maps: Tensor  # [B, channels, H, W]: the same for every class
    cells: Tensor  # [B, H, W, D], from `FeatureStatistics.get_cells`
    whitened_norms: Tensor  # [B, H, W]
    directions: list[Tensor]  # one [B, H, W, D] of unit vectors for each backbone output


def encode_image(
    encoder: CellEncoder, features: Mapping[str, Tensor], feature_stats: FeatureStatistics
) -> GuidedImageFeatures:
    """Encode backbone outputs [B, D, H, W]."""
    levels = {name: normalize_cells(features[name]) for name in encoder.projections}
    cells = levels[feature_stats.feature]
    whitened = feature_stats.whiten(cells)
    norms = whitened.norm(dim=-1).clamp(min=1e-6)
    directions = list((levels | {feature_stats.feature: whitened / norms[..., None]}).values())
    return GuidedImageFeatures(encoder(list(levels.values()), directions), cells, norms, directions)


def compute_class_features(
    image: GuidedImageFeatures, feature_stats: FeatureStatistics, codes: Tensor, response_scales: Sequence[float] = (1,)
) -> Tensor:
    """Map codes [B, C, F, D + 1] to the response maps [B, C, 4, H, W] that `localization` describes."""
    responses = _compute_responses(image, codes)
    similarities = _compute_similarities(
        image, feature_stats, codes[:, :, SIMILARITY_FILTER], responses[:, :, SIMILARITY_FILTER]
    )
    return torch.cat(
        [responses * responses.new_tensor(response_scales)[:, None, None], 2 * similarities[:, :, None]], 2
    )


def compute_cell_class_scores(image: GuidedImageFeatures, feature_stats: FeatureStatistics, codes: Tensor) -> Tensor:
    """Return the class scores [C, H, W], from 0 to 1, of one image's cells for codes [C, F, D + 1]."""
    filters = codes[None, :, SIMILARITY_FILTER]
    responses = _compute_responses(image, filters[:, :, None])[:, :, 0]
    return _compute_class_scores(
        responses / _PEAK_RESPONSE, _compute_similarities(image, feature_stats, filters, responses)
    )[0]


def _compute_class_scores(responses: Tensor, similarities: Tensor) -> Tensor:
    return (responses.clamp(0, 1) * similarities.clamp(0, 1)).sqrt()


def _compute_responses(image: GuidedImageFeatures, codes: Tensor) -> Tensor:
    return torch.einsum("bcfd,bhwd->bcfhw", codes[..., :-1], image.cells) + codes[:, :, :, -1, None, None]


def _compute_similarities(
    image: GuidedImageFeatures, feature_stats: FeatureStatistics, filters: Tensor, responses: Tensor
) -> Tensor:
    """The responses [B, C, H, W] of filters [B, C, D + 1], as cosines in whitened space."""
    lengths = feature_stats.compute_whitened_norm(filters[..., :-1]).clamp(min=1e-6)
    return responses / (lengths[:, :, None, None] * image.whitened_norms[:, None])


def get_cell_similarities(class_maps: Tensor) -> Tensor:
    """The cosines [B, C, H, W] between cells and classes, out of `compute_class_features`."""
    return class_maps[:, :, -1] / 2


def compute_box_class_scores(
    image: GuidedImageFeatures, feature_stats: FeatureStatistics, filters: Tensor, boxes: Tensor, classes: Tensor
) -> Tensor:
    """Return the class scores [N] of the mean cells of boxes [N, 4], for `classes` [N] of filters [C, D + 1]."""
    return _compute_class_scores(
        *_compute_pooled_responses(
            image, feature_stats, filters, compute_pooling_weights(boxes, *image.cells.shape[1:3]), classes
        )
    )


def compute_object_similarities(
    image: GuidedImageFeatures, feature_stats: FeatureStatistics, codes: Tensor, boxes: Tensor, classes: Tensor
) -> Tensor:
    """Return the similarities [N] of boxes [N, 4] to their `classes` [N] of codes [C, F, D + 1].

    Cells are weighted by their response, so that the background in a thin or occluded instance's box has no effect.
    """
    responses = _compute_responses(image, codes[None, :, SIMILARITY_FILTER, None]).flatten(2)[0]
    weights = compute_pooling_weights(boxes, *image.cells.shape[1:3]) * responses.clamp(min=1e-2).pow(3)[classes]
    return _compute_pooled_responses(
        image, feature_stats, codes[:, SIMILARITY_FILTER], F.normalize(weights, p=1, dim=-1), classes
    )[1]


def _compute_pooled_responses(
    image: GuidedImageFeatures, feature_stats: FeatureStatistics, filters: Tensor, cell_weights: Tensor, classes: Tensor
) -> tuple[Tensor, Tensor]:
    """The responses [N] and similarities [N] of the means that `cell_weights` [N, H * W] take."""
    pooled = cell_weights @ image.cells[0].flatten(0, 1)
    weights, biases = filters[:, :-1], filters[:, -1]
    responses = (pooled * weights[classes]).sum(-1) + biases[classes]
    lengths = feature_stats.compute_whitened_norm(weights)[classes] * feature_stats.whiten(pooled).norm(dim=-1)
    return responses, responses / lengths.clamp(min=1e-6)
