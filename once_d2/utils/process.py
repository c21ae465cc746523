"""Process-wide settings. The library never applies them; a program that owns its process may."""

import ctypes
import platform
import warnings

from PIL import Image

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_MMAP_THRESHOLD_BYTES = 256 << 20
_TRIM_THRESHOLD_BYTES = 512 << 20


def configure_process() -> None:
    """Tune the whole process for detection, as the `once` command and the scripts in tools/ do. Results do not change.

    glibc keeps up to 512 MB of freed memory for reuse. Pillow's `DecompressionBombWarning` is ignored, since
    `limits.IMAGE_PIXELS` applies instead.
    """
    _set_allocator_thresholds()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _set_allocator_thresholds() -> None:
    """By default glibc returns each large tensor to the kernel, and the next one page-faults its memory in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # Old versions reject this mmap threshold, and for them the trim threshold alone would be slower.
        if libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES):
            libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
