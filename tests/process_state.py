"""A program for test_process_state.py. It prints which process-wide settings each step changes, as JSON."""

import ctypes
import io
import json
import logging
import os
import random
import signal
import sys
import warnings

# What these libraries do on import is not the subject.
import detectron2.engine  # noqa: F401
import numpy as np
import pillow_heif
import scipy.sparse  # noqa: F401
import scipy.special  # noqa: F401
import timm  # noqa: F401
import torch
from PIL import Image

loaded_symbols = set()


def record_symbol(event, arguments):
    if event == "ctypes.dlsym":
        loaded_symbols.add(arguments[1])


def get_process_state():
    return {
        "allocator": "mallopt" in loaded_symbols,
        "environment": dict(os.environ),
        "hidden modules": [name for name, module in list(sys.modules.items()) if module is None],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "OpenMP block time": getattr(ctypes.CDLL(torch._C.__file__), "kmp_get_blocktime", int)(),
        "Pillow": (set(Image.OPEN), Image.MAX_IMAGE_PIXELS),
        "PyTorch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_float32_matmul_precision()),
        "random state": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "warning filters": list(warnings.filters),
    }


def import_package():
    import once_d2  # noqa: F401


def run_detector():
    from once_d2 import Detector

    detector = Detector.load(device="cpu")
    detector.enroll("noise", [(pixels, [[10, 10, 40, 40]])])
    detector.detect(heic_file)


def configure_process():
    import once_d2

    once_d2.configure_process()


if __name__ == "__main__":
    pixels, heic_file = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8), io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(heic_file)
    Image.init()
    sys.addaudithook(record_symbol)
    changes = {}
    for step in (import_package, run_detector, configure_process):
        before = get_process_state()
        step()
        changes[step.__name__] = [key for key, value in get_process_state().items() if value != before[key]]
    print(json.dumps(changes))
