"""Migration of version 1 class records. Their statistics become the summary of a class with no stored example."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from once_d2.structures.box_ops import compute_object_sizes
from once_d2.utils.names import normalize_class_name


def migrate_names[Value](by_name: Mapping[str, Value]) -> dict[str, Value]:
    """With canonical names. Classes that would then share a name keep their spelling, so that none is lost."""
    counts = Counter(map(normalize_class_name, by_name))
    canonical = {name: new for name in by_name if (new := normalize_class_name(name)) and counts[new] == 1}
    return {canonical.get(name, name): value for name, value in by_name.items()}


def migrate_size_sums(box_statistics: Tensor) -> Tensor:
    """Version 1 box statistics [3, 7] (`box_calibration`) to size sums [3, 4] (`codes.sizes`).

    Version 1 has no image side. It follows from the mean size, which is stored both in pixels and in image sides.
    """
    counts, sums, squares = box_statistics[:, 4:].double()
    means = sums / counts
    variances = (squares / counts - means.square()).clamp(min=0)
    log_side = means[2] - compute_object_sizes(torch.cat([means.new_zeros(2), means[:2].exp()])[None])[0].log()
    means = torch.cat([means[:2] + log_side, means[2:], log_side[None]])
    return counts[0] * torch.stack(
        [torch.ones_like(means), means, means.square() + torch.cat([variances, 0 * counts[:1]])]
    )
