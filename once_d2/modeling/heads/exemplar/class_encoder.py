"""The networks that summarize a class: its embedding, and whether it is present in an image at all."""

import torch
from torch import Tensor, nn

from once_d2.codes.descriptors import LAYOUT_SIZE, PIXEL_LAYOUT_COUNT
from once_d2.codes.sizes import SIZE_PRIOR_DIM
from once_d2.codes.space import FeatureStatistics

from .exemplar_code import ExemplarCode, get_statistic_count
from .layers import EMBEDDING_DIM, build_mlp
from .responses import CODE_MAP_COUNT, FILTER_COUNT

_SUMMARY_DIM = FILTER_COUNT + 2 + SIZE_PRIOR_DIM
_LAYOUT_DIM = 48
_TOP_COUNTS = (1, 4, 16)


def summarize_classes(
    feature_stats: FeatureStatistics, codes: Tensor, example_counts: Tensor, size_priors: Tensor
) -> Tensor:
    """[P, _SUMMARY_DIM] from what every class has: codes [P, 3, D + 1], counts [P] and size priors [P, 8]."""
    lengths = feature_stats.compute_whitened_norm(codes[..., :-1]).float().clamp(1e-3, 10.0).log() + 1.5
    counts = example_counts.clamp(1, 16)[:, None]
    log_sizes, deviations, others = size_priors.split([3, 3, 2], 1)
    sizes = [log_sizes.clamp(-1, 4) - 1.5, (deviations + 0.03).log() + 2, 2 * others.clamp(max=1.5)]
    is_known = (others[:, :1] > 0).float()
    return torch.cat([lengths, counts.log() - 1, 1 / counts, torch.cat(sizes, 1) * is_known], 1)


class ClassEncoder(nn.Module):
    """The examples' layouts show where their boxes lie relative to the objects, so detections can follow that."""

    def __init__(self, level_count: int):
        super().__init__()
        self.layout = build_mlp((level_count + PIXEL_LAYOUT_COUNT) * LAYOUT_SIZE**2, 96, _LAYOUT_DIM)
        input_dim = _SUMMARY_DIM + get_statistic_count(level_count) + _LAYOUT_DIM + 1
        self.embedding = build_mlp(input_dim, 192, EMBEDDING_DIM)

    def forward(self, summaries: Tensor, code: ExemplarCode) -> Tensor:
        """[P, EMBEDDING_DIM]. It does not depend on the negatives."""
        positive = (code.labels > 0).float()[..., None]
        layouts = self.layout(code.templates.appearance.layouts[:, 1:].flatten(2))
        layouts = (layouts * positive).sum(1) / positive.sum(1).clamp(min=1)
        return self.embedding(torch.cat([summaries, code.statistics, layouts, code.has_positives[:, None]], 1))


class PresenceClassifier(nn.Module):
    """Costs one matrix product a class, so that an absent class can skip the other networks."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = build_mlp(_SUMMARY_DIM + CODE_MAP_COUNT * (len(_TOP_COUNTS) + 1), 64, 64, 1)

    def forward(self, summaries: Tensor, code_maps: Tensor) -> Tensor:
        """The logits [P] that the image has an instance, from code maps [P, 6, N]."""
        padded = nn.functional.pad(code_maps, (0, max(_TOP_COUNTS)), value=-1.0)
        highest = padded.topk(max(_TOP_COUNTS), -1)[0]
        means = [highest[..., :count].mean(-1) for count in _TOP_COUNTS]
        return self.mlp(torch.cat([summaries, *means, code_maps.mean(-1)], 1))[:, 0].float()
