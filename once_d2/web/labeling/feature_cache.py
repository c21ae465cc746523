"""A size-bounded disk cache of backbone outputs, keyed by the backbone and its input."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from once_d2.utils.files import write_atomically

Features = dict[str, Tensor]


class FeatureCache:
    """Wraps the `forward` of a backbone until `close`. Only calls inside `activate` use the cache.

    Features are rounded to fp16 on a miss too, so results do not depend on the state of the cache.
    """

    def __init__(self, backbone: nn.Module, backbone_digest: str, directory: Path, max_bytes: int):
        self.miss_count = 0
        self._backbone, self._backbone_digest = backbone, backbone_digest
        self._directory, self._max_bytes = directory, max_bytes
        self._start_time = time.time()
        self._activation: ContextVar[tuple[Callable[[int], None], bool] | None] = ContextVar("cache", default=None)
        self._run_backbone = backbone.forward
        vars(backbone)["forward"] = self._get_features

    def close(self) -> None:
        vars(self._backbone).pop("forward", None)

    @contextmanager
    def activate(self, report_progress: Callable[[int], None], *, is_background: bool = False) -> Iterator[None]:
        """Use the cache in this thread.

        Args:
            report_progress: called with 0 before each backbone pass and with 1 after it. It may raise to cancel.
            is_background: evict no entry that was used since the cache was opened. Otherwise a scan of more images
                than fit would replace every entry before its next use.
        """
        token = self._activation.set((report_progress, is_background))
        try:
            yield
        finally:
            self._activation.reset(token)

    def _get_features(self, images: Tensor) -> Features:
        if not (activation := self._activation.get()):
            return self._run_backbone(images)
        report_progress, is_background = activation
        report_progress(0)
        digest = hashlib.sha256(f"{self._backbone_digest} {images.shape} {images.dtype}".encode())
        digest.update(images.cpu().contiguous().numpy())
        path = self._directory / f"{digest.hexdigest()[:32]}.safetensors"
        try:
            stored = load(path.read_bytes())
            os.utime(path)
        except (OSError, SafetensorError):
            self.miss_count += 1
            outputs = self._run_backbone(images).items()
            # The index in the key preserves the order of the levels.
            stored = {
                f"{i:02} {k}": v.permute(0, 2, 3, 1).half().contiguous().cpu() for i, (k, v) in enumerate(outputs)
            }
            with suppress(OSError):  # A full or read-only disk only makes later searches slower.
                self._write_entry(path, save(stored), is_background)
        report_progress(1)
        return {key[3:]: stored[key].to(images.device).float().permute(0, 3, 1, 2) for key in sorted(stored)}

    def _write_entry(self, path: Path, content: bytes, is_background: bool) -> None:
        """Evict the least recently used entries until `content` fits. If it cannot fit, it is not written."""
        self._directory.mkdir(parents=True, exist_ok=True)
        entries = sorted((e.stat().st_mtime, e.stat().st_size, e.path) for e in os.scandir(self._directory))
        excess_bytes = sum(size for _, size, _ in entries) + len(content) - self._max_bytes
        for last_used, size, entry_path in entries if len(content) <= self._max_bytes else ():
            if excess_bytes <= 0 or (is_background and last_used >= self._start_time):
                break
            os.unlink(entry_path)
            excess_bytes -= size
        if excess_bytes <= 0:
            write_atomically(path, content)
