"""Converting a module to ONNX through `torch.export`."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import torch
from onnxscript import ir
from torch import Tensor, nn
from torch.export import Dim

_OPSET_VERSION = 18

type DynamicAxes = Mapping[str, Mapping[int, str]]  # By input or output name: the name of each axis that may vary.


def export_onnx(
    module: nn.Module, inputs: Mapping[str, Tensor], output_names: Sequence[str], dynamic_axes: DynamicAxes
) -> bytes:
    """Return `module` as a serialized ONNX model that includes its weights.

    Args:
        inputs: examples of the positional arguments, by input name. A dynamic axis needs a length of at least 2.
    """
    arguments, shapes = tuple(inputs.values()), torch.export.ShapesCollection()
    for name, tensor in inputs.items():
        shapes[tensor] = dict.fromkeys(dynamic_axes.get(name, ()), Dim.DYNAMIC)
    with _silence_exporter(), torch.no_grad():
        # Separately, since after a failure `torch.onnx.export` tries a mode that fixes data-dependent sizes.
        program = torch.export.export(module, arguments, dynamic_shapes=shapes.dynamic_shapes(module, arguments))
        program.example_inputs = None  # With them PyTorch generates input guards, which fail for `*args`.
        converted = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=output_names,
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    assert converted is not None
    graph = converted.model.graph
    for value in (*graph.inputs, *graph.outputs):
        assert value.name is not None and value.shape is not None
        names = dynamic_axes.get(value.name, {})
        value.shape = ir.Shape([names.get(axis, size) for axis, size in enumerate(value.shape)])
    for node in graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # It assumes lengths of at least 2, and ONNX Runtime would size buffers by it.
    content = converted.model_proto.SerializeToString()
    onnx.checker.check_model(content)
    return content


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Its warnings concern PyTorch's internals and operators that these graphs do not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
