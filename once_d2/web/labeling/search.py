"""The threads that derive classes and search the directory.

The foreground thread derives the classes and searches the current image. The background thread searches the other
images while the foreground thread is idle. A backbone pass cannot be interrupted, so with one thread every edit would
wait for one.
"""

import hashlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from once_d2.inference.snapshot import Snapshot

from .. import model_access
from ..detector_service import DetectorService
from ..image_store import FileSignature, ImageStore, get_file_signature
from .derivation import ClassDeriver
from .feature_cache import FeatureCache
from .predictions import Prediction, PredictionCache
from .store import AnnotationStore, Row
from .thresholds import MIN_SCORE_RATIO

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0  # How soon another process's change to the store or the class file is noticed.


class _CanceledError(Exception):
    """Raised between backbone passes to abandon the running task."""


class _Query(NamedTuple):
    snapshot: Snapshot
    min_score: float
    version: str


class BackgroundSearch:
    """Requests read its attributes without locks. `revision` increases whenever one of them changes."""

    def __init__(
        self, service: DetectorService, store: AnnotationStore, images: ImageStore, cache: Path, max_cache_bytes: int
    ):
        self.revision = 0
        self.is_paused = False
        self.store_revision = -1  # The revision of the store that the classes reflect.
        self.signatures: dict[str, FileSignature] = {}  # Of every image, in the order of their names.
        self.deriver = ClassDeriver(service, store, images)
        with service.lock_detector() as detector:
            self._model_digest = model_access.compute_model_digest(detector)
            self._query = _Query(detector.get_snapshot(), 0, "")
            backbone, digest = model_access.get_backbone(detector), model_access.compute_backbone_digest(detector)
        self.feature_cache = FeatureCache(backbone, digest, cache / "features", max_cache_bytes)
        self._predictions = PredictionCache(cache / "predictions-1.sqlite", images.directory)
        self._predictions.load_predictions()
        self._service, self._store, self._images = service, store, images
        self._current_image: str | None = None
        self._reviewed: set[str] = set()
        self._inputs: object = None  # What the classes and the query were last computed from.
        self._is_closed = False
        self._update_lock, self._search_lock = threading.Lock(), threading.Lock()
        self._errors: dict[int, str | None] = {}  # By thread id.
        self._activities: dict[int, Row] = {}  # By thread id.
        self._foreground_event, self._background_event = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=self._run_loop, args=arguments, daemon=True)
            for arguments in [
                (self._run_foreground_step, self._foreground_event),
                (self._run_background_step, self._background_event),
            ]
        ]
        self.scan_directory()

    @property
    def has_classes(self) -> bool:
        return bool(self._query.snapshot.class_names)

    @property
    def activity(self) -> Row | None:
        """The latest running task's "type", "image" and "pass_count"."""
        return next(reversed(self._activities.copy().values()), None)

    @property
    def error(self) -> str | None:
        """Why a thread's last step failed."""
        return next(filter(None, self._errors.copy().values()), None)

    def start_threads(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._foreground_event.set()
        self._background_event.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        self.feature_cache.close()

    def notify_change(self) -> None:
        self.revision += 1
        self._foreground_event.set()

    def scan_directory(self) -> None:
        directory = self._images.directory
        signatures = {name: get_file_signature(f"{directory}/{name}") for name in self._images.list_names()}
        if signatures != self.signatures:
            self.signatures = signatures
            self.deriver.clear_failures()
            self.notify_change()

    def set_current_image(self, image: str) -> None:
        """Search `image` before any other. Raises FileNotFoundError if the directory lacks it."""
        if get_file_signature(self._images.get_path(image)) != self.signatures.get(image):
            self.scan_directory()
        if image != self._current_image:
            self._current_image = image
            self._foreground_event.set()

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self.notify_change()

    def get_prediction(self, image: str) -> Prediction | None:
        """The latest result for the file's present contents, which may be for earlier classes."""
        prediction = self._predictions.by_image.get(image)
        return prediction if prediction and prediction.signature == self.signatures.get(image) else None

    def is_up_to_date(self, image: str) -> bool:
        prediction = self.get_prediction(image)
        return prediction is not None and prediction.version == self._query.version

    def update_classes(self) -> None:
        """Block until the classes reflect the store."""
        with self._update_lock:
            with self._service.lock_detector(), self._store.begin_read() as transaction:
                revision, signatures = transaction.get_revision(), self.signatures
                if (revision, self._service.revision, signatures) == self._inputs:
                    return
                thresholds = [row["threshold"] for row in transaction.list_classes() if row["threshold"]]
                self._reviewed = transaction.list_reviewed_images()
            self._run_task("learning", None, lambda: self.deriver.update_classes(signatures), lambda: self._is_closed)
            with self._service.lock_detector() as detector:
                digests = [self.deriver.get_digest(name, record) for name, record in self._service.records.items()]
                min_score = min([MIN_SCORE_RATIO * detector.default_threshold, *thresholds])
                version = hashlib.sha256(repr((self._model_digest, digests, min_score)).encode()).hexdigest()[:16]
                self._query = _Query(detector.get_snapshot(), min_score, version)
                self._inputs = revision, self._service.revision, signatures
            self.store_revision = revision
            self.revision += 1

    def search_image(self, image: str, should_cancel: Callable[[], bool] = lambda: False) -> Prediction:
        """Return the prediction for the classes of the last `update_classes`, from the cache if possible."""
        with self._search_lock:  # An export and the background thread must not both compute the same result.
            return self._search_image(image, should_cancel)

    def _search_image(self, image: str, should_cancel: Callable[[], bool]) -> Prediction:
        query, signature, prediction = self._query, self.signatures.get(image), self.get_prediction(image)
        if prediction and prediction.version == query.version:
            return prediction

        def detect_objects() -> list[Row]:
            path = self._images.get_path(image)
            return model_access.detect_objects(query.snapshot, path, query.min_score) if self.has_classes else []

        try:
            detections = self._run_task("searching", image, detect_objects, should_cancel)
            prediction = Prediction(query.version, signature, detections)
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            prediction = Prediction(query.version, signature, [], str(error) or repr(error))
        if not self.is_up_to_date(image):  # Another thread may have stored a newer result.
            self._predictions.put_prediction(image, prediction)
            self.revision += 1
        return prediction

    def _run_task[Result](
        self, task_type: str, image: str | None, run: Callable[[], Result], should_cancel: Callable[[], bool]
    ) -> Result:
        activity: Row = {"type": task_type, "image": image, "pass_count": 0}

        def report_progress(pass_count: int) -> None:
            if should_cancel():
                raise _CanceledError
            activity["pass_count"] += pass_count
            if pass_count and activity["pass_count"] > 1:
                self.revision += 1

        self._activities[threading.get_ident()] = activity
        try:
            with self.feature_cache.activate(report_progress, is_background=image not in (None, self._current_image)):
                return run()
        finally:
            del self._activities[threading.get_ident()]

    def _run_loop(self, run_step: Callable[[], None], wake_event: threading.Event) -> None:
        while not self._is_closed:
            error = None
            try:
                run_step()
            except _CanceledError:
                self.notify_change()
            except Exception as exception:  # The thread must outlive any failure, which the page then shows.
                error = str(exception) or repr(exception)
                if error != self.error and not isinstance(exception, OSError | ValueError):
                    logger.exception("The search failed.")
            if error != self._errors.get(threading.get_ident()):
                self._errors[threading.get_ident()] = error
                self.revision += 1
            wake_event.wait(_POLL_SECONDS)
            wake_event.clear()

    def _run_foreground_step(self) -> None:
        self.update_classes()
        image, checked_revision = self._current_image, self.store_revision

        def should_cancel() -> bool:
            nonlocal checked_revision
            if self._is_closed or self.is_paused or image != self._current_image:
                return True
            previous_revision, checked_revision = checked_revision, self._read_store_revision()
            # An edit that changes no class, such as a draft, must not restart a long search.
            return checked_revision != previous_revision and self.deriver.is_outdated(self.signatures)

        if image and self._is_enabled() and self._needs_search(image):
            self._search_image(image, should_cancel)
        self._background_event.set()

    def _run_background_step(self) -> None:
        """Search an image that was never searched, else one with an outdated result."""
        version = self._query.version

        def has_foreground_work() -> bool:
            return self._needs_search(self._current_image) or self._read_store_revision() != self.store_revision

        def should_cancel() -> bool:
            return not self._is_enabled() or self._query.version != version or has_foreground_work()

        if not should_cancel() and (images := list(filter(self._needs_search, self.signatures))):
            self.search_image(
                next((each for each in images if not self.get_prediction(each)), images[0]), should_cancel
            )
            self._background_event.set()

    def _is_enabled(self) -> bool:
        """Without a current image no page was opened, and searching would only slow down the API's other clients."""
        return self.has_classes and self._current_image is not None and not (self.is_paused or self._is_closed)

    def _needs_search(self, image: str | None) -> bool:
        return image in self.signatures and image not in self._reviewed and not self.is_up_to_date(image)

    def _read_store_revision(self) -> int:
        with self._store.begin_read() as transaction:
            return transaction.get_revision()
