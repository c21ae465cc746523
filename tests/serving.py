"""Servers for tests: an application in this process, or `once serve` in another, on a free loopback port."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import uvicorn

from once_d2.web.app import create_app
from once_d2.web.detector_service import DetectorService
from once_d2.web.image_store import ImageStore
from once_d2.web.labeling.session import LabelingSession
from once_d2.web.labeling.store import STORE_FILE_NAME, AnnotationStore

ONCE = [Path(sys.executable).with_name("once")]
TIMEOUT_SECONDS = 60


@contextmanager
def start_server_process(*arguments, command=ONCE, **options):
    """Yield the address that `once serve` prints. On exit it gets SIGKILL, so it cannot save anything."""
    command = [*command, "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield re.search(r"http\S+", process.stdout.readline())[0]
        finally:
            process.kill()


@contextmanager
def open_session(detector, directory, class_file=None, max_cache_bytes=10**9):
    """A session without its search threads. The class file and the cache are beside `directory`."""
    service = DetectorService(detector, class_file or directory.parent / "classes.safetensors")
    store, cache = AnnotationStore(directory / STORE_FILE_NAME), directory.parent / "cache"
    session = LabelingSession(service, ImageStore(directory), store, cache, max_cache_bytes)
    with closing(session.search):
        yield session


@contextmanager
def start_server_thread(session, port=0):
    """Start the session's search and serve it. Yields the port."""
    server = uvicorn.Server(uvicorn.Config(create_app(session), log_level="error", ws="none"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        session.search.start_threads()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            session.search.notify_change()  # Ends any long poll.
            thread.join()


def wait_until(condition):
    """Return the first truthy result of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition did not become true before the timeout."
        time.sleep(0.02)
    return result
