"""What the head derives from a class's examples, in closed form."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from once_d2.codes.descriptors import PART_COUNT, Descriptors, average_parts
from once_d2.codes.exemplars import Context, compute_example_weights
from once_d2.utils.precision import disable_autocast
from once_d2.utils.tensor_fields import TensorFields

from .image_encoder import Whitening
from .matching import ContextWhitening, Templates, compare_templates, get_similarity_count, make_templates

_CONTEXT_STRENGTH = 2.0  # The weight of the context's second moment, against 1 for the training images'.
_KERNEL_PENALTY = 0.3


def get_statistic_count(level_count: int) -> int:
    return 2 * get_similarity_count(level_count) + 4 * level_count + 5


@dataclass(frozen=True, eq=False)
class ExemplarCode(TensorFields):
    """Of P classes. Where there is no positive example, all that depends on the positives is 0 or masked."""

    labels: Tensor  # [P, J]: 1 positive, -1 negative, 0 padding
    context: ContextWhitening
    templates: Templates  # [P, 1 + J]: the mean of the positives, then each example
    filters: Tensor  # [P, L, 10 + J, D]: discriminants of the mean's nine parts, of the mean, and of each example
    biases: Tensor  # [P, L, 10 + J]
    coefficients: Tensor  # [P, kernels, J, 2]: kernel ridge regression of the labels, and of 1 on the positives
    layout_deviations: Tensor  # [P, L + 3, 12, 12]: the standard deviation over the positives
    statistics: Tensor  # [P, get_statistic_count(L)], above all of the similarities between the positives

    @property
    def has_positives(self) -> Tensor:
        """[P]: 1.0 or 0.0"""
        return (self.labels > 0).float().amax(1)


@torch.no_grad()
@disable_autocast
def solve_exemplar_code(whitening: Whitening, examples: Descriptors, labels: Tensor, context: Context) -> ExemplarCode:
    """For the descriptors and labels [P, J] of P classes' examples, and their contexts."""
    positive = (labels > 0).float()
    count = positive.sum(1, keepdim=True)
    weights = F.normalize(positive * compute_example_weights(examples.appearance.log_sizes), p=1, dim=1)

    def prepend_mean(values: Tensor) -> Tensor:
        mean = (weights[:, None] @ values.flatten(2)).unflatten(2, values.shape[2:])
        return torch.cat([mean, values], 1)

    described = examples.map_tensors(prepend_mean)
    parts = whitening(described.parts.transpose(1, 2).flatten(2, 3)).unflatten(2, (-1, PART_COUNT))
    fractions = F.normalize(context.counts, p=1, dim=1)[:, None, :, None]
    centroids = whitening(context.centroids.transpose(1, 2))
    # Only half of the context's mean is subtracted, since the context may hold unlabeled instances of the class.
    offset = 0.5 * (fractions * centroids).sum(2, keepdim=True)
    transform = ContextWhitening.solve(offset, (_CONTEXT_STRENGTH * fractions).sqrt() * centroids)
    templates = make_templates(parts, described.appearance, transform)

    mean_parts = transform.whiten(parts[:, :, 0])
    contrasts = mean_parts[:, :, :9] - mean_parts[:, :, :9].mean(2, keepdim=True)
    contrasts = contrasts / (contrasts.square().sum(-1, keepdim=True).mean(2, keepdim=True) + 1)
    filters, biases = transform.make_filters(
        torch.cat([contrasts, templates.means / templates.log_norms.exp()[..., None]], 2)
    )

    similarities, kernels = compare_templates(templates, templates)
    similarities, identity = similarities[:, 1:, 1:], torch.eye(labels.shape[1], device=labels.device)
    pairs = (positive[:, :, None] * positive[:, None] * (1 - identity))[..., None]
    mean_similarities = (pairs * similarities).sum((1, 2)) / pairs.sum((1, 2)).clamp(min=1)
    best_similarities = similarities.masked_fill(pairs == 0, -1e4).amax(2)
    best_similarities = (positive[..., None] * best_similarities).sum(1) / count.clamp(min=1) * (count > 1)

    valid = (labels != 0).float()
    gram = kernels[:, :, 1:, 1:] * (valid[:, :, None] * valid[:, None])[:, None] + _KERNEL_PENALTY * identity
    factor = torch.linalg.cholesky_ex(gram)[0]
    targets = torch.stack([labels.float(), positive], -1)[:, None]
    coefficients = torch.linalg.solve_triangular(
        factor.mT, torch.linalg.solve_triangular(factor, targets, upper=False), upper=True
    )

    layouts, prototype = described.appearance.layouts, average_parts(parts[:, :, 0])
    variances = (weights[..., None, None, None] * (layouts[:, 1:] - layouts[:, :1]).square()).sum(1)
    statistics = [
        mean_similarities,
        best_similarities,
        (prototype.norm(dim=-1) + 0.1).log() - 1.5,
        templates.log_norms[:, :, 0] - 1,
        (offset[:, :, 0].norm(dim=-1) + 1).log() - 1,
        F.cosine_similarity(prototype, offset[:, :, 0], dim=-1),
        described.appearance.log_sizes[:, 0] - 1.5,
        count.clamp(1, 16).log() - 1,
        1 / count.clamp(min=1),
        (count > 1).float(),
    ]
    return ExemplarCode(
        labels=labels,
        context=transform,
        templates=templates,
        filters=filters,
        biases=biases,
        coefficients=coefficients,
        layout_deviations=variances.sqrt(),
        statistics=torch.cat(statistics, 1) * (count > 0),
    )
