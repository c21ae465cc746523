"""Bounding the memory that concurrent requests use for images."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from once_d2.data.media.images import count_pixels

Result = TypeVar("Result")

_LARGE_PIXELS = 13_000_000
_SMALL_IMAGE_THREADS = 4
_IN_MEMORY_BODY_BYTES = 1_000_000


class DecodeQueue:
    """Processes one large image and a few small ones at a time.

    The threads are dedicated, since the allocator keeps freed memory for each thread that has decoded an image.
    """

    def __init__(self) -> None:
        self._large_pool, self._small_pool = ThreadPoolExecutor(1), ThreadPoolExecutor(_SMALL_IMAGE_THREADS)

    def run_on_file(self, path: Path, process: Callable[[Path], Result]) -> Result:
        """Blocks until `process(path)` has run. Call it without holding the detector service's lock."""
        return self._select_pool(path).submit(process, path).result()

    async def run_on_body(self, request: Request, process: Callable[[io.BytesIO], Result]) -> Result:
        """A body that is queued is kept on disk."""

        def process_body() -> Result:
            body.seek(0)
            return process(io.BytesIO(body.read()))

        with SpooledTemporaryFile(_IN_MEMORY_BODY_BYTES) as body:
            async for chunk in request.stream():
                body.write(chunk)
            return await run_in_threadpool(lambda: self._select_pool(body).submit(process_body).result())

    def _select_pool(self, image: Path | IO[bytes]) -> ThreadPoolExecutor:
        return self._large_pool if count_pixels(image) > _LARGE_PIXELS else self._small_pool
