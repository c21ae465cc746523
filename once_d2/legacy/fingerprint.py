"""Version 1 fingerprints, which end in one digest of the weights of all the file's code sources."""

from collections.abc import Callable, Set
from itertools import combinations

from torch import Tensor

from once_d2.codes.fingerprint import compute_weights_digest
from once_d2.errors import ModelError


def matches_version_1_fingerprint(
    stored: str, features: str, used: Set[str], available: Set[str], get_weights: Callable[[str], list[Tensor]]
) -> bool:
    """Whether `stored` was made from the sources `used`, together with any others of `available`.

    Removing a source's last class from a file left that source in its digest.
    """
    prefix, _, digest = stored.rpartition(" ")
    if prefix != features or "=" in digest:
        return False
    weights = {}
    for source in available | used:
        try:
            weights[source] = get_weights(source)
        except ModelError:  # The model was not trained with this source.
            if source in used:
                raise
    others = sorted(weights.keys() - used)
    candidates = (used | set(extra) for count in range(len(others) + 1) for extra in combinations(others, count))
    return any(
        compute_weights_digest(tensor for source in sorted(sources) for tensor in weights[source]) == digest
        for sources in candidates
    )
