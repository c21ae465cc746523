"""timm's Muon optimizer, in a precision that the device has."""

from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import timm.optim
import torch

from once_d2.utils.precision import has_native_bf16


class Muon(timm.optim.Muon):
    """timm always orthogonalizes in bf16, and has no argument for it. Emulated, that takes seconds a step."""

    def step(self, closure: Any = None) -> Any:
        module, device = import_module(timm.optim.Muon.__module__), self.param_groups[0]["params"][0].device
        dtype = torch.bfloat16 if has_native_bf16(device) else torch.float32
        with patch.object(
            module, "zeropower_via_newtonschulz", partial(module.zeropower_via_newtonschulz, dtype=dtype)
        ):
            return super().step(closure)
