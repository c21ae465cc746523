"""Which device and number format the backbone runs in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps

import torch


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def get_backbone_dtype(precision: str, device: torch.device, *, frozen: bool = False) -> torch.dtype:
    """Resolve MODEL.ONCE.PRECISION. "auto" is bf16 only where the hardware has it: emulated, it is slower than fp32."""
    if precision == "auto" and frozen and device.type == "cuda":
        return get_amp_dtype(device)  # fp16 would need loss scaling, if there were gradients.
    if precision == "auto":
        precision = "bf16" if has_native_bf16(device) else "fp32"
    dtypes = {"bf16": torch.bfloat16, "fp32": torch.float32}
    if precision not in dtypes:
        raise ValueError(f"MODEL.ONCE.PRECISION must be auto, bf16 or fp32, got {precision!r}")
    return dtypes[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """Compute in a result of `get_backbone_dtype`. In fp32 this leaves a trainer's own mixed precision in force."""
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def get_amp_dtype(device: torch.device) -> torch.dtype:
    """What SOLVER.AMP.ENABLED computes in. bf16 needs no loss scaling."""
    return torch.bfloat16 if has_native_bf16(device) else torch.float16


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def disable_autocast[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate box arithmetic or a linear solve, for which half precision is insufficient."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with ExitStack() as stack:
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            return function(*args, **kwargs)

    return wrapper
