"""Fingerprints: strings that identify the weights that a class's statistics were computed with.

One is the backbone's name and output, then SOURCE=DIGEST for each source whose statistics depend on trained weights.
"""

import hashlib
from collections.abc import Iterable, Mapping

from torch import Tensor

from once_d2.errors import ClassFileError


def compute_weights_digest(weights: Iterable[Tensor]) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `weights`."""
    digest = hashlib.sha256()
    for tensor in weights:
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def format_fingerprint(features: str, digests: Mapping[str, str]) -> str:
    """Join the backbone's name and output, `features`, with the weights digests by source name."""
    return " ".join([features, *(f"{source}={digest}" for source, digest in sorted(digests.items()))])


def parse_fingerprint(fingerprint: str) -> tuple[str, dict[str, str]]:
    """The arguments of `format_fingerprint`."""
    words = fingerprint.split(" ")
    digests = {word.rpartition("=")[0]: word.rpartition("=")[2] for word in words if "=" in word}
    return " ".join(word for word in words if "=" not in word), digests


def check_fingerprint(stored: str, expected: str) -> None:
    """`stored` may also name sources that `expected` does not, since a file keeps them when classes are removed."""
    (stored_features, stored_digests), (features, digests) = parse_fingerprint(stored), parse_fingerprint(expected)
    if stored_features != features or not digests.items() <= stored_digests.items():
        raise ClassFileError(f"its classes were made from the features {stored!r}, not {expected!r}")


def merge_fingerprints(first: str, second: str) -> str:
    """Return the fingerprint of both sets of classes. Raises ClassFileError if they disagree on a source."""
    (features, digests), (other_features, other_digests) = parse_fingerprint(first), parse_fingerprint(second)
    check_fingerprint(format_fingerprint(other_features, digests | other_digests), first)
    return format_fingerprint(features, digests | other_digests)
