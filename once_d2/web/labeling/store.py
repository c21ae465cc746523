"""The annotation store: one SQLite file with the user's boxes, classes and edit history (docs/formats.md)."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from once_d2.errors import LabelError

FORMAT_VERSION = 1
STORE_FILE_NAME = "once-annotations.sqlite"
MAX_HISTORY_LENGTH = 1000

Row = dict[str, Any]
Change = tuple[str, str, Row | None, Row | None]  # Table, id, row before, row after.

_APPLICATION_ID = int.from_bytes(b"once")
_LOCK_TIMEOUT_SECONDS = 60
_JSON_COLUMNS = {"box", "proposal_box", "keypoints", "keypoint_names", "value", "changes", "examples"}
_SCHEMA = f"""
CREATE TABLE settings (id TEXT PRIMARY KEY, value TEXT);
CREATE TABLE classes (id TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE, position INTEGER, threshold REAL,
    keypoint_names TEXT);
CREATE TABLE images (id TEXT PRIMARY KEY, width INTEGER, height INTEGER, is_reviewed INTEGER, revision INTEGER);
CREATE TABLE annotations (id TEXT PRIMARY KEY, image TEXT NOT NULL, class_id TEXT, status TEXT NOT NULL,
    box TEXT NOT NULL, keypoints TEXT, score REAL, proposal_box TEXT, revision INTEGER);
CREATE INDEX annotations_by_image ON annotations (image);
CREATE INDEX annotations_by_class ON annotations (class_id, status, revision);
CREATE TABLE history (id INTEGER PRIMARY KEY, is_undone INTEGER, description TEXT, image TEXT, changes TEXT);
CREATE TABLE requests (id TEXT PRIMARY KEY, revision INTEGER);
CREATE TABLE derived_records (id TEXT PRIMARY KEY, class_id TEXT, base_id TEXT, examples TEXT, revision INTEGER,
    removed_from TEXT);
CREATE TABLE base_records (id TEXT PRIMARY KEY, content BLOB);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION}
"""


class Transaction:
    """Row access by table and `id`. `changes` records each write, so that an edit can be undone."""

    def __init__(self, connection: sqlite3.Connection):
        self._connection = connection
        self.changes: list[Change] = []

    def run_query(self, sql: str, *parameters: object) -> list[Row]:
        """Run one statement and return its rows, with JSON columns decoded. Writes are not recorded in `changes`."""
        cursor = self._connection.execute(sql, parameters)
        names = [column[0] for column in cursor.description or ()]
        rows = [dict(zip(names, values, strict=True)) for values in cursor]
        for name in _JSON_COLUMNS.intersection(names):
            for row in rows:
                row[name] = row[name] and json.loads(row[name])
        return rows

    def get_row(self, table: str, row_id: str) -> Row | None:
        return next(iter(self.run_query(f"SELECT * FROM {table} WHERE id = ?", row_id)), None)

    def put_row(self, table: str, row: Row) -> None:
        """Insert `row`, or update the given columns of the row with its `id`."""
        before = self.get_row(table, row["id"])
        if (after := (before or {}) | row) == before:
            return
        values = [json.dumps(v) if k in _JSON_COLUMNS and v is not None else v for k, v in after.items()]
        assignments = ", ".join(f"{name} = excluded.{name}" for name in after)
        self.run_query(
            f"INSERT INTO {table} ({', '.join(after)}) VALUES ({', '.join('?' * len(after))}) "
            f"ON CONFLICT (id) DO UPDATE SET {assignments}",
            *values,
        )
        self.changes.append((table, row["id"], before, after))

    def delete_row(self, table: str, row_id: str) -> None:
        for before in self.run_query(f"DELETE FROM {table} WHERE id = ? RETURNING *", row_id):
            self.changes.append((table, row_id, before, None))

    def get_setting(self, name: str, default: Any) -> Any:
        return row["value"] if (row := self.get_row("settings", name)) else default

    def get_revision(self) -> int:
        """The number of edits, undos and redos so far."""
        return self.get_setting("revision", 0)

    def list_classes(self) -> list[Row]:
        return self.run_query("SELECT * FROM classes ORDER BY position, id")

    def find_class(self, name: str) -> Row | None:
        return next(iter(self.run_query("SELECT * FROM classes WHERE name = ?", name)), None)

    def list_reviewed_images(self) -> set[str]:
        return {row["id"] for row in self.run_query("SELECT id FROM images WHERE is_reviewed")}

    def list_annotations(self, image: str) -> list[Row]:
        """The image's annotations, each with its `class_name`, which is None for a draft."""
        return self.run_query(
            "SELECT a.*, c.name AS class_name FROM annotations a LEFT JOIN classes c ON c.id = class_id "
            "WHERE image = ? ORDER BY a.rowid",
            image,
        )

    def get_history_entry(self, *, is_undone: bool) -> Row | None:
        """The `id`, `description` and `image` of the next edit to redo (`is_undone`) or to undo."""
        order = "ASC" if is_undone else "DESC"
        sql = f"SELECT id, description, image FROM history WHERE is_undone = ? ORDER BY id {order} LIMIT 1"
        return next(iter(self.run_query(sql, is_undone)), None)

    def record_edit(self, description: str, image: str | None) -> None:
        """Make `changes` one undoable edit, and discard the edits that could be redone."""
        if not self.changes:
            return
        self.run_query("DELETE FROM history WHERE is_undone")
        self.run_query("INSERT INTO history VALUES (NULL, 0, ?, ?, ?)", description, image, json.dumps(self.changes))
        self.run_query("DELETE FROM history WHERE id <= (SELECT MAX(id) FROM history) - ?", MAX_HISTORY_LENGTH)
        self._increment_revision()

    def replay_edit(self, *, is_redo: bool) -> Row | None:
        """Undo or redo one edit, and return its history entry. Returns None if there is no such edit."""
        if not (entry := self.get_history_entry(is_undone=is_redo)):
            return None
        (row,) = self.run_query(
            "UPDATE history SET is_undone = ? WHERE id = ? RETURNING changes", not is_redo, entry["id"]
        )
        for table, row_id, before, after in row["changes"] if is_redo else reversed(row["changes"]):
            if target := after if is_redo else before:
                self.put_row(table, target)
            else:
                self.delete_row(table, row_id)
        self._increment_revision()
        return entry

    def _increment_revision(self) -> None:
        self.put_row("settings", {"id": "revision", "value": self.get_revision() + 1})


class AnnotationStore:
    """Any number of threads and processes may use one file. The first write creates it."""

    def __init__(self, path: Path):
        self.path = path.absolute()
        with self.begin_read():  # Rejects a file in another format before any work is done.
            pass

    @contextmanager
    def begin_read(self) -> Iterator[Transaction]:
        """A consistent view of the store."""
        with self._connect(self.path if self.path.exists() else ":memory:", "BEGIN") as connection:
            if self._check_format(connection):
                yield Transaction(connection)
                return
        with self._connect(":memory:", "BEGIN") as connection:
            _create_tables(connection)
            yield Transaction(connection)

    @contextmanager
    def begin_write(self) -> Iterator[Transaction]:
        """All writes are on disk when the block ends. If it raises, none is applied."""
        with self._connect(self.path, "BEGIN IMMEDIATE") as connection:
            if not self._check_format(connection):
                _create_tables(connection)
            yield Transaction(connection)
            connection.execute("COMMIT")

    @contextmanager
    def _connect(self, database: Path | str, begin_statement: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(database, timeout=_LOCK_TIMEOUT_SECONDS, autocommit=True)) as connection:
                connection.execute(begin_statement)
                yield connection
        except sqlite3.IntegrityError as error:
            raise LabelError(f"The edit conflicts with the contents of {self.path}: {error}.") from error
        except sqlite3.DatabaseError as error:
            message = f"Cannot use the annotation store {self.path}: {error}. --annotations selects another file."
            raise OSError(message) from error

    def _check_format(self, connection: sqlite3.Connection) -> bool:
        """Return whether the database has tables. Raises LabelError if they are not those of FORMAT_VERSION."""
        application_id, version, table_count = connection.execute(
            "SELECT *, (SELECT COUNT(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if table_count and application_id != _APPLICATION_ID:
            raise LabelError(f"{self.path} is an SQLite database, but not an annotation store.")
        if version > FORMAT_VERSION:
            raise LabelError(f"{self.path} has format version {version}; this once_d2 reads up to {FORMAT_VERSION}.")
        return bool(table_count)


def _create_tables(connection: sqlite3.Connection) -> None:
    for statement in _SCHEMA.split(";"):
        connection.execute(statement)
