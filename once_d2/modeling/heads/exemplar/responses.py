"""Dense similarity maps between an image and a class. Nothing here has trainable parameters."""

import torch
from torch import Tensor
from torch.nn import functional as F

from once_d2.codes.descriptors import LAYOUT_SIZE, REGION_SCALE, average_parts
from once_d2.codes.resampling import compute_interval_weights
from once_d2.codes.space import FeatureStatistics
from once_d2.utils.precision import disable_autocast

from .exemplar_code import ExemplarCode
from .image_encoder import GRADIENT_STRIDE, ImageFeatures

FILTER_COUNT = 3  # In a code.
CODE_MAP_COUNT = 2 * FILTER_COUNT
_MAX_RESPONSE = 4.0


def get_map_count(level_count: int) -> int:
    return CODE_MAP_COUNT + 2 + 16 * level_count + 2 + 4


@disable_autocast
def compute_code_maps(image: ImageFeatures, feature_stats: FeatureStatistics, codes: Tensor) -> Tensor:
    """Codes [B, C, 3, D + 1] to [P, 6, N]: each filter's response on the last level, then twice its cosine."""
    batch_size, filters = codes.shape[0], codes.flatten(1, 2)
    responses = filters[..., :-1] @ image.maps.cells[:, -1].transpose(1, 2) + filters[..., -1:]
    lengths = feature_stats.compute_whitened_norm(filters[..., :-1]).clamp(min=1e-6)
    cosines = responses / (lengths[..., None] * image.norms[:, -1:])
    shape = (batch_size * codes.shape[1], FILTER_COUNT, -1)
    return torch.cat([responses.reshape(shape), 2 * cosines.reshape(shape)], 1).clamp(-_MAX_RESPONSE, _MAX_RESPONSE)


def select_response_maps(class_maps: Tensor) -> Tensor:
    """The result of `compute_class_maps` to the response maps [P, 4, H, W] that `localization` describes."""
    return torch.cat([class_maps[:, :FILTER_COUNT], class_maps[:, FILTER_COUNT + 1, None]], 1)


@disable_autocast
def compute_class_maps(image: ImageFeatures, code_maps: Tensor, code: ExemplarCode, log_sizes: Tensor) -> Tensor:
    """The proposal network's input [P, get_map_count(L), H, W], for objects of `log_sizes` [P, 2] in cells."""
    pair_count, grid = code_maps.shape[0], (image.maps.height, image.maps.width)
    sizes = log_sizes.exp()
    code_maps = code_maps.reshape(pair_count, -1, *grid)
    by_level = _compute_level_maps(image, code).reshape(pair_count, -1, 13, *grid)
    windows = _average_windows(torch.cat([code_maps[:, 1:2], by_level[:, :, 9]], 1), sizes)
    exemplar_maps = [
        by_level.flatten(1, 2),
        _align_parts(by_level[:, :, :9], sizes),
        windows[:, 1:].flatten(1, 2),
        _compute_color_maps(image, code).reshape(pair_count, 2, *grid),
        _correlate_gradients(image, code, sizes),
    ]
    return torch.cat([code_maps, windows[:, 0], torch.cat(exemplar_maps, 1) * code.has_positives.view(-1, 1, 1, 1)], 1)


def _compute_level_maps(image: ImageFeatures, code: ExemplarCode) -> Tensor:
    """[P, L, 13, N]: nine part responses; the mean's and the best example's response; their cosines."""
    batch_size, level_count, cell_count, channel_count = image.whitened.shape

    def apply_filters(filters: Tensor) -> Tensor:
        by_image = filters.reshape(batch_size, -1, level_count, filters.shape[2], channel_count).transpose(1, 2)
        products = by_image.flatten(2, 3) @ image.whitened.transpose(2, 3)
        return products.reshape(batch_size, level_count, -1, filters.shape[2], cell_count).transpose(1, 2)

    responses = apply_filters(code.filters).flatten(0, 1) + code.biases[..., None]
    cosines = (2 * apply_filters(code.templates.global_means) / image.norms[:, None, :, None]).flatten(0, 1)
    penalties = -100 * (code.labels <= 0).float()[:, None, :, None]
    maps = [
        responses[:, :, :10],
        (responses[:, :, 10:] + penalties).amax(2, keepdim=True),
        cosines[:, :, :1],
        (cosines[:, :, 1:] + penalties).amax(2, keepdim=True),
    ]
    return torch.cat(maps, 2).clamp(-_MAX_RESPONSE, _MAX_RESPONSE)


def _compute_color_maps(image: ImageFeatures, code: ExemplarCode) -> Tensor:
    """[P, 2, N]: each cell's log color distance from the mean example, and from the nearest one."""
    colors = average_parts(code.templates.appearance.colors)
    by_image = colors.reshape(image.colors.shape[0], -1, colors.shape[1], 3, 1)
    distances = (by_image - image.colors[:, None, None]).abs().sum(3).flatten(0, 1)
    nearest = (distances[:, 1:] + 3 * (code.labels <= 0).float()[..., None]).amin(1)
    return (torch.stack([distances[:, 0], nearest], 1) + 0.05).log() + 1


def _make_bin_weights(extents: Tensor, bin_count: int, points: Tensor, length: int) -> Tensor:
    """[P, bin_count, M, length]: averages each bin of a window of `extents` [P], centered on each of points [M]."""
    steps = (extents / bin_count)[:, None, None]
    offsets = torch.arange(bin_count, device=extents.device)[:, None] - (bin_count - 1) / 2
    return compute_interval_weights(points + steps * offsets, steps, length)


def _make_cell_weights(maps: Tensor, sizes: Tensor, bin_count: int) -> tuple[Tensor, Tensor]:
    """Row and column weights of windows of sizes [P, 2] around each cell of maps [..., H, W]."""
    rows, columns = (
        _make_bin_weights(extents, bin_count, torch.arange(length, device=maps.device) + 0.5, length)
        for extents, length in ((sizes[:, 1], maps.shape[-2]), (sizes[:, 0], maps.shape[-1]))
    )
    return rows, columns


def _average_windows(maps: Tensor, sizes: Tensor) -> Tensor:
    """Maps [P, K, H, W] to their means [P, K, 2, H, W] over the expected box, and over it with its surround."""
    weights = (_make_cell_weights(maps, factor * sizes, 1) for factor in (1, 1.8))
    return torch.stack([rows @ maps @ columns.transpose(2, 3) for rows, columns in weights], 2)


def _align_parts(responses: Tensor, sizes: Tensor) -> Tensor:
    """Part responses [P, L, 9, H, W] to [P, L, H, W]: their mean, each taken at its position in the expected box."""
    rows, columns = _make_cell_weights(responses, sizes, 3)
    rows, columns = rows.repeat_interleave(3, 1)[:, None], columns.repeat(1, 3, 1, 1)[:, None]
    return 4 * (rows @ responses @ columns.transpose(3, 4)).mean(2)


def _correlate_gradients(image: ImageFeatures, code: ExemplarCode, sizes: Tensor) -> Tensor:
    """[P, 4, H, W]: the mean example's gradient layout, correlated with the image at 2x2 positions in each cell."""
    (batch_size, map_height, map_width), pair_count = image.gradients.shape, sizes.shape[0]
    scale = image.maps.pixels.shape[2] / image.maps.height / GRADIENT_STRIDE
    rows, columns = (
        _make_bin_weights(
            scale * REGION_SCALE * extents,
            LAYOUT_SIZE,
            scale * (torch.arange(2 * cell_count, device=sizes.device) + 0.5) / 2,
            length,
        )
        for extents, cell_count, length in (
            (sizes[:, 1], image.maps.height, map_height),
            (sizes[:, 0], image.maps.width, map_width),
        )
    )
    template = code.templates.appearance.layouts[:, 0, -3:-1].mean(1)
    template = F.normalize((template - template.mean((1, 2), keepdim=True)).flatten(1), dim=1, eps=1e-2)
    by_row = rows.reshape(batch_size, -1, map_height) @ image.gradients
    by_row = by_row.reshape(pair_count, LAYOUT_SIZE, -1)
    by_column = template.reshape(pair_count, LAYOUT_SIZE, LAYOUT_SIZE).transpose(1, 2) @ by_row
    correlations = (by_column.reshape(pair_count, LAYOUT_SIZE, -1, map_width) @ columns.transpose(2, 3)).sum(1)
    means = by_row.mean(1).reshape(pair_count, -1, map_width) @ columns.mean(1).transpose(1, 2)
    return F.pixel_unshuffle((correlations / (4 * means + 0.004))[:, None], 2)
