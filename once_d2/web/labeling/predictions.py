"""The latest detections of each image. They are cached on disk, so that a search resumes after a restart."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..image_store import FileSignature
from .store import Row

_MAX_CACHED_IMAGES = 100_000  # Over all directories.


class Prediction(NamedTuple):
    version: str  # Identifies the model, the classes and the minimum score.
    signature: FileSignature  # Of the image file.
    detections: list[Row]
    error: str | None = None


class PredictionCache:
    """If the database cannot be used, predictions are kept in memory only."""

    def __init__(self, path: Path, image_directory: Path):
        self._path, self._key = path, bytes(image_directory)
        self.by_image: dict[str, Prediction] = {}

    def load_predictions(self) -> None:
        with suppress(OSError, sqlite3.Error), self._connect() as connection:
            sql = "DELETE FROM predictions WHERE rowid <= (SELECT MAX(rowid) FROM predictions) - ?"
            connection.execute(sql, [_MAX_CACHED_IMAGES])
            for image, text in connection.execute("SELECT image, value FROM predictions WHERE root = ?", [self._key]):
                version, signature, detections, _ = json.loads(text)
                self.by_image.setdefault(image, Prediction(version, tuple(signature), detections))

    def put_prediction(self, image: str, prediction: Prediction) -> None:
        """A failure is not written to disk, so it is retried after a restart."""
        self.by_image[image] = prediction
        if prediction.error is None and prediction.signature:
            with suppress(OSError, sqlite3.Error), self._connect() as connection:
                connection.execute(
                    "REPLACE INTO predictions VALUES (?, ?, ?)", [self._key, image, json.dumps(prediction)]
                )

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._path, autocommit=True)) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS predictions (root, image, value, PRIMARY KEY (root, image))")
            yield connection
