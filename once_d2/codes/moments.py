"""A set of cells in a fixed amount of memory: their weight, their mean and most of their covariance."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

ClassStatistics = dict[str, Tensor]


@dataclass(frozen=True)
class Moments:
    count: Tensor  # the cells' total weight
    mean: Tensor  # [D]
    factor: Tensor  # [rank, D]; factorᵀ factor approximates their covariance

    def compute_mixture_rows(self, other_mean: Tensor, fraction: Tensor) -> Tensor:
        """Return R such that mixing this in turns a covariance Σ around `other_mean` into (1 - fraction) Σ + RᵀR."""
        between = (fraction * (1 - fraction)).sqrt()[..., None] * (self.mean - other_mean)
        return torch.cat(
            [fraction.sqrt()[..., None, None] * self.factor.to(other_mean.dtype), between[..., None, :]], -2
        )

    def mix_with(self, other: "Moments", fraction: Tensor) -> "Moments":
        """Return the exact moments of a mixture in which `other` has the weight `fraction`."""
        rows = torch.cat(
            [(1 - fraction).sqrt() * self.factor.to(self.mean.dtype), other.compute_mixture_rows(self.mean, fraction)]
        )
        return Moments(self.count + other.count, self.mean.lerp(other.mean.to(self.mean.dtype), fraction), rows)

    def select_channels(self, channels: slice) -> "Moments":
        """Return the fp64 moments of `channels`."""
        return Moments(self.count.double(), self.mean[channels].double(), self.factor[:, channels].double())

    def sample_gaussian(self, count: int, generator: torch.Generator) -> Tensor:
        """Return [count, D] from the Gaussian with these moments. A CPU `generator` makes it device-independent."""
        noise = torch.randn(count, len(self.factor), generator=generator)
        return self.mean.float() + noise.to(self.mean.device) @ self.factor.float()


@dataclass(frozen=True)
class LowRankMomentEstimator:
    """Keeps Moments in statistics, as NAME_count, NAME_mean and an fp16 NAME_factor of at most `rank` rows."""

    name: str
    rank: int

    def estimate(self, cells: Tensor, weights: Tensor) -> ClassStatistics:
        """Return the statistics of cells [N, D] with weights [N], or {} if all weights are 0."""
        cells, weights = cells[weights > 0], weights[weights > 0].float()
        if len(cells) == 0:
            return {}
        fractions = weights / weights.sum()
        mean = weights @ cells / weights.sum()
        return self._to_statistics(Moments(weights.sum(), mean, (cells - mean) * fractions.sqrt()[:, None]))

    def read(self, statistics: ClassStatistics) -> Moments | None:
        """Return this estimator's moments in `statistics`, or None if it has none."""
        keys = self._get_keys()
        return Moments(*(statistics[key] for key in keys)) if keys[0] in statistics else None

    def merge(self, earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
        """Return this estimator's keys for the union of both sets of cells."""
        first, second = self.read(earlier), self.read(later)
        if first and second:
            return self._to_statistics(first.mix_with(second, second.count / (first.count + second.count)))
        return {key: value for key, value in (earlier | later).items() if key in self._get_keys()}

    def _get_keys(self) -> list[str]:
        return [f"{self.name}_{part}" for part in ("count", "mean", "factor")]

    def _to_statistics(self, moments: Moments) -> ClassStatistics:
        factor = _compute_principal_rows(moments.factor, self.rank).half().contiguous()
        return dict(zip(self._get_keys(), (moments.count, moments.mean, factor), strict=True))


def compute_mean_and_covariance(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the fp64 mean [..., 1, D] and covariance [..., D, D] of a stream of cells [..., N, D]."""
    total = scatter = torch.zeros(())
    count = 0
    for cells in batches:
        total, scatter = total + cells.sum(-2, keepdim=True).double(), scatter + (cells.mT @ cells).double()
        count += cells.shape[-2]
    mean = total / count
    return mean, scatter / count - mean.mT @ mean


def solve_low_rank(diagonal: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """(diag(diagonal) + rowsᵀ rows)⁻¹ targets by Woodbury's identity, for [..., D], [..., rank, D] and [..., D]."""
    scaled = rows / diagonal[..., None, :]
    factor = torch.linalg.cholesky_ex(
        torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device) + scaled @ rows.mT
    )[0]
    half = torch.linalg.solve_triangular(factor, scaled @ targets[..., None], upper=False)
    return targets / diagonal - (torch.linalg.solve_triangular(factor.mT, half, upper=True).mT @ scaled)[..., 0, :]


def _compute_principal_rows(rows: Tensor, rank: int) -> Tensor:
    """At most `rank` rows whose Gram matrix is nearest to that of `rows` [N, D]."""
    # Decompose whichever Gram matrix is smaller; that is several times faster than an SVD.
    if len(rows) < rows.shape[1]:
        _, mixtures = torch.linalg.eigh((rows @ rows.T).double())
        return mixtures[:, -rank:].T.float() @ rows
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    return (axes * variances.clamp(min=0).sqrt())[:, -rank:].T
