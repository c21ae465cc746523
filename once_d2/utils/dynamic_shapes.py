"""Indexing with data-dependent lengths, in a form that `torch.export` accepts. Eager results are the usual ones."""

import torch
from torch import Tensor


def assume_nonempty(values: Tensor) -> Tensor:
    """Return `values` [N, ...], for which an exported graph guarantees N ≥ 1.

    The exporter must select broadcasting rules and memory formats without knowing N, and can do so only for N ≥ 2.
    ONNX has no memory formats and drops the assertion, so the graph is also correct for N = 1.
    """
    if torch.compiler.is_exporting():
        torch._check(values.shape[0] >= 2)
    return values
