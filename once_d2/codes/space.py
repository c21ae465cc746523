"""The statistics of the feature map that codes are applied to, and pooling of boxes in it."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .filters import LinearFilters
from .moments import Moments, compute_mean_and_covariance

_WHITENING_PENALTY = 3.0  # In units of the mean variance. Less amplifies noise; more loses the gain.
_CORE_FRACTION = 0.6  # Half of a box's pooling weight lies on this central fraction of each side.


class FeatureStatistics(nn.Module):
    """Holds the mean μ and covariance Σ of the training images' cells, into which no label goes."""

    mean: Tensor  # [D]
    axes: Tensor  # [D, D]; columns are the eigenvectors of Σ
    variances: Tensor  # [D]; its eigenvalues
    base_class_codes: Tensor  # [C, F, D + 1]: the base classes' learned codes, if any, whether or not they are in use

    def __init__(
        self,
        *,
        backbone_name: str,
        feature: str,
        channels: int,
        stride: int,
        filters: LinearFilters | None = None,
    ):
        """`filters` describes the codes of a linear head."""
        super().__init__()
        self.filters = filters
        self.register_buffer("base_class_codes", torch.zeros(0), persistent=False)
        self.feature = feature
        self.stride = stride
        self.fingerprint = f"{backbone_name} {feature}"
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("axes", torch.eye(channels))
        self.register_buffer("variances", torch.full((channels,), 1 / channels))

    @property
    def is_fitted(self) -> bool:
        return bool(self.mean.any())

    def get_cells(self, features: Mapping[str, Tensor]) -> Tensor:
        """Backbone outputs [B, D, H, W] to [B, H, W, D]: as they are for a linear head, else at unit length."""
        maps = features[self.feature]
        return maps.permute(0, 2, 3, 1) if self.filters else normalize_cells(maps)

    def fit(self, cell_maps: Iterable[Tensor]) -> None:
        """Estimate μ and Σ from a stream of cells [..., D]."""
        mean, covariance = compute_mean_and_covariance(cells.flatten(0, -2).to(self.mean.device) for cells in cell_maps)
        self.set_background(mean[0], covariance)

    def set_background(self, mean: Tensor, covariance: Tensor) -> None:
        """Set μ [D] and Σ [D, D]."""
        variances, axes = torch.linalg.eigh(covariance)
        self.mean.copy_(mean)
        self.axes.copy_(axes)
        self.variances.copy_(variances.clamp(min=0))

    def get_background(self) -> Moments:
        """Return μ and Σ as fp64 moments."""
        return Moments(self.mean.new_ones(()), self.mean.double(), (self.axes * self.variances.sqrt()).T.double())

    def whiten(self, cells: Tensor) -> Tensor:
        """Map cells [..., D] to coordinates in which the background has zero mean and about isotropic covariance."""
        return (cells - self.mean) @ (self.axes / self._compute_scales())

    def compute_whitened_norm(self, weights: Tensor) -> Tensor:
        """The length [...] that linear filters [..., D] on cells have as filters on whitened cells."""
        return (weights @ self.axes * self._compute_scales()).norm(dim=-1)

    def _compute_scales(self) -> Tensor:
        return (self.variances + _WHITENING_PENALTY * self.variances.mean()).sqrt()


def normalize_cells(feature_map: Tensor) -> Tensor:
    """[B, D, H, W] to unit vectors [B, H, W, D]."""
    return F.normalize(feature_map.permute(0, 2, 3, 1), dim=-1)


def compute_box_coverage(boxes: Tensor, height: int, width: int) -> Tensor:
    """The fraction [..., H, W] of each cell that lies inside boxes [..., 4] (x0, y0, x1, y1 in cells)."""

    def compute_overlaps(low: Tensor, high: Tensor, size: int) -> Tensor:
        edges = torch.arange(size, device=boxes.device)
        return (torch.minimum(high[..., None], edges + 1) - torch.maximum(low[..., None], edges)).clamp(min=0)

    x0, y0, x1, y1 = boxes.unbind(-1)
    return compute_overlaps(y0, y1, height)[..., :, None] * compute_overlaps(x0, x1, width)[..., None, :]


def compute_pooling_weights(boxes: Tensor, height: int, width: int) -> Tensor:
    """Weights [..., H * W] that sum to 1 and average the cells of boxes [..., 4] (x0, y0, x1, y1 in cells)."""
    margin = (boxes[..., 2:] - boxes[..., :2]) * (1 - _CORE_FRACTION) / 2
    cores = boxes + torch.cat([margin, -margin], -1)
    whole, core = (F.normalize(compute_box_coverage(b, height, width).flatten(-2), p=1, dim=-1) for b in (boxes, cores))
    return (whole + core) / 2


def pool_boxes(cells: Tensor, boxes: Tensor) -> Tensor:
    """The mean cell [K, D] of each of boxes [K, 4] (in cells) in a map [H, W, D]."""
    return compute_pooling_weights(boxes, *cells.shape[:2]) @ cells.flatten(0, 1)
