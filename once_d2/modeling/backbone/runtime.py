"""Running a frozen network in OpenVINO, which on a CPU is faster than PyTorch."""

import ctypes
import hashlib
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from once_d2.errors import ModelError

from .compiled_cache import read_cache_entry, write_cache_entry

_TELEMETRY_MODULE = "openvino_telemetry"
_PARALLEL_ELEMENT_COUNT = 2**16  # Above PyTorch's grain size, so that an operation on it starts the OpenMP threads.


class _Session(NamedTuple):
    core: Any
    model: Any
    request: Any
    lock: threading.Lock


# Detectors share these, and they live as long as the process, so that no collection or fork tears OpenVINO down.
_SESSIONS: dict[object, _Session] = {}


def uses_openvino(runtime: str, device: torch.device) -> bool:
    """Resolve MODEL.ONCE.RUNTIME."""
    if runtime not in ("auto", "pytorch"):
        raise ModelError(f"MODEL.ONCE.RUNTIME must be auto or pytorch, got {runtime!r}.")
    return runtime == "auto" and device.type == "cpu" and find_spec("openvino") is not None


class CompiledNetwork(nn.Module):
    """Maps one fp32 tensor to several. It is cached on disk, so later starts build no PyTorch network."""

    def __init__(self, key: str, export_program: Callable[[], ExportedProgram], dtype: torch.dtype):
        """
        Args:
            key: must change whenever the result of `export_program` would.
            export_program: called only if the cache has no entry for `key`.
            dtype: what the network computes in, bf16 or fp32.
        """
        super().__init__()
        if (session_key := (key, dtype, torch.get_num_threads())) not in _SESSIONS:
            _SESSIONS[session_key] = _create_session(key, export_program, dtype)
        self._session = _SESSIONS[session_key]
        self.channels: int = self._session.model.output(0).partial_shape[-1].get_length()

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        array = inputs.float().contiguous().cpu().numpy()
        _suspend_openmp_threads()
        with self._session.lock:
            outputs = self._session.request.infer([array], share_inputs=True)
        return tuple(torch.from_numpy(output).to(inputs.device) for output in outputs.to_tuple())

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


def _create_session(key: str, export_program: Callable[[], ExportedProgram], dtype: torch.dtype) -> _Session:
    openvino = _import_openvino()
    core, precision = openvino.Core(), "bf16" if dtype == torch.bfloat16 else "f32"
    properties = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
        "CPU_RUNTIME_CACHE_CAPACITY": 500,  # Kernels for each input size; the default grows for hours.
    }
    hardware = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    entry_name = hashlib.sha256(repr((key, openvino.__version__, hardware, precision)).encode()).hexdigest()[:24]
    model = None
    with suppress(OSError, RuntimeError):  # An absent or unusable cache entry is compiled again.
        model = core.import_model(read_cache_entry(entry_name), "CPU", properties)
    if model is None:
        model = core.compile_model(_convert_program(export_program()), "CPU", properties)
        with suppress(OSError):  # A read-only cache directory only makes every start slower.
            write_cache_entry(entry_name, model.export_model().getvalue())
    return _Session(core, model, model.create_infer_request(), threading.Lock())


def _convert_program(program: ExportedProgram) -> Any:
    """Return an `openvino.Model`. `openvino.convert_model` would also reconfigure logging, and may send telemetry."""
    from openvino.frontend import FrontEndManager
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

    decoder = TorchFXPythonDecoder.from_exported_program(program)  # The front end does not keep it alive.
    front_end = FrontEndManager().load_by_framework("pytorch")
    return front_end.convert(front_end.load(decoder))


def _import_openvino() -> Any:
    """The import sends telemetry to Intel if it can import the client for that, which is therefore hidden meanwhile."""
    client = sys.modules.get(_TELEMETRY_MODULE)
    sys.modules[_TELEMETRY_MODULE] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        sys.modules.pop(_TELEMETRY_MODULE, None)
        if client:
            sys.modules[_TELEMETRY_MODULE] = client
    return openvino


def _suspend_openmp_threads() -> None:
    """Make PyTorch's worker threads sleep until its next operation, without changing an OpenMP setting.

    LLVM's and Intel's OpenMP spin for 200 ms after each operation, on the cores that OpenVINO then needs. A worker
    takes its block time from the last parallel region, so one small region with a block time of 0 ends the spin.
    """
    library = ctypes.CDLL(torch._C.__file__)
    if hasattr(library, "kmp_set_blocktime"):  # Other OpenMP libraries have no such setting, and spin far less.
        block_time = library.kmp_get_blocktime()
        library.kmp_set_blocktime(0)
        try:
            torch.ones(_PARALLEL_ELEMENT_COUNT, device="cpu")
        finally:
            library.kmp_set_blocktime(block_time)
