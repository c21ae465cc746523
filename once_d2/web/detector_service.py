"""One Detector, shared by threads and kept equal to its class file."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from once_d2.data.media.images import ImageLike
from once_d2.detector import Detector
from once_d2.errors import LabelError
from once_d2.results.reports import Report, create_report

from .image_store import FileSignature, get_file_signature
from .model_access import ClassRecord, lock_class_file

_MAX_UNDO_STEPS = 100
_MAX_CACHED_REPORTS = 10_000


class DetectorService:
    """Other programs may change the class file. It is then loaded again, and the undo history is cleared."""

    def __init__(self, detector: Detector, class_file: Path):
        self.class_file = class_file
        self.default_threshold = detector.default_threshold
        self.revision = 0  # Increases whenever the classes change.
        self.records: dict[str, ClassRecord] = {}  # As last loaded or saved. Readable without the lock.
        self._detector, self._lock = detector, threading.RLock()
        self._signature: FileSignature = None
        self._history: deque[dict[str, ClassRecord]] = deque(maxlen=_MAX_UNDO_STEPS)
        self._cached_detect = lru_cache(_MAX_CACHED_REPORTS)(
            lambda path, threshold, _: self.detect_in_image(path, threshold)
        )
        detector.replace_classes({})
        self._reload_if_changed()

    @property
    def can_undo(self) -> bool:
        return bool(self._history)

    @contextmanager
    def lock_detector(self) -> Iterator[Detector]:
        """Exclusive access to the detector, with the class file's current classes."""
        with self._lock:
            self._reload_if_changed()
            yield self._detector

    def change_classes(self, edit: Callable[[Detector], object], *, is_undoable: bool = True) -> None:
        """Apply `edit` and save, or on any error do neither. Without `is_undoable` the undo history is cleared."""
        with lock_class_file(self.class_file), self.lock_detector():
            self._history.append(self._commit_edit(edit))
            if not is_undoable:
                self._history.clear()

    def undo_change(self) -> None:
        with lock_class_file(self.class_file), self.lock_detector():
            if not self._history:
                raise LabelError("There is no change to undo.")
            self._commit_edit(lambda detector: detector.replace_classes(self._history[-1]))
            self._history.pop()

    def detect_in_image(self, image: ImageLike, threshold: float | None) -> Report:
        with self.lock_detector() as detector:
            snapshot = detector.get_snapshot()
        return create_report(snapshot.detect(image, threshold), snapshot.class_names, snapshot.point_names)

    def detect_in_file(self, path: Path, threshold: float | None) -> Report:
        """The result is cached until the file or the classes change."""
        with self.lock_detector():
            version = self.revision, get_file_signature(path)
        return self._cached_detect(path, threshold, version)

    def _commit_edit(self, edit: Callable[[Detector], object]) -> dict[str, ClassRecord]:
        """Returns the previous classes."""
        previous = self._detector.get_class_records()
        try:
            edit(self._detector)
            self._detector.save_classes(self.class_file)
        except BaseException:
            self._detector.replace_classes(previous)
            raise
        self._publish_classes(get_file_signature(self.class_file))
        return previous

    def _reload_if_changed(self) -> None:
        if (signature := get_file_signature(self.class_file)) != self._signature:
            self._signature = (0, 0, 0)  # Matches no file, so a failed load is retried and nothing is overwritten.
            self._detector.replace_classes({})
            self._history.clear()
            if signature:
                self._detector.load_classes(self.class_file)
            self._publish_classes(signature)

    def _publish_classes(self, signature: FileSignature) -> None:
        self._signature, self.records = signature, self._detector.get_class_records()
        self.revision += 1
