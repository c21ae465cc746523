"""Whether stored class records were computed with the same weights as a model has."""

from collections.abc import Collection, Iterable
from functools import partial

from torch import Tensor

from once_d2.codes import CODE_SOURCE_REGISTRY, ClassRecord
from once_d2.codes.fingerprint import check_fingerprint, compute_weights_digest, format_fingerprint
from once_d2.legacy.fingerprint import matches_version_1_fingerprint
from once_d2.modeling import ONCE


def compute_fingerprint(model: ONCE, records: Iterable[ClassRecord]) -> str:
    """Identify all that `records` were computed with. A class file opens only where this is the same."""
    weights = {name: _get_source_weights(model, name) for name in {record.source for record in records}}
    digests = {name: compute_weights_digest(tensors) for name, tensors in weights.items() if tensors}
    return format_fingerprint(model.code_space.fingerprint, digests)


def check_model_fingerprint(model: ONCE, stored: str, records: Collection[ClassRecord]) -> None:
    """Raise ClassFileError unless `records`, saved with the fingerprint `stored`, are valid for `model`."""
    used, layout = {record.source for record in records}, model.head.code_layout
    available = {source.name or key.lower() for key, source in CODE_SOURCE_REGISTRY if source.supports_layout(layout)}
    get_weights = partial(_get_source_weights, model)
    if not matches_version_1_fingerprint(stored, model.code_space.fingerprint, used, available, get_weights):
        check_fingerprint(stored, compute_fingerprint(model, records))


def _get_source_weights(model: ONCE, source: str) -> list[Tensor]:
    return model.solver.get_source(source).get_statistics_weights(model.backbone)
