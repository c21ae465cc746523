"""Keeping the class file's classes equal to what the annotations imply.

A class is its *base*, which is whatever other programs enrolled under its name, plus its selected annotations. The
store remembers the digest, base and examples of each record that it derived. Any other record belongs to another
program, and becomes the base of the class with its name. The store is written before the class file, so that a crash
between the two writes loses nothing.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

from once_d2.detector import Detector
from once_d2.errors import LabelError

from .. import model_access
from ..detector_service import DetectorService
from ..image_store import ImageStore
from ..model_access import ClassRecord
from .examples import Example, select_examples
from .operations import ensure_class
from .store import AnnotationStore, Row, Transaction

_MAX_RECORDS_PER_CLASS = 100  # Remembered in `derived_records`.

Records = Mapping[str, ClassRecord]


@dataclass(frozen=True)
class _Update:
    class_id: str
    name: str | None  # None if the class was removed from the store.
    examples: frozenset[Example]
    previous_name: str | None  # Of its record in the class file.
    previous: Row | None  # From `derived_records`.


class ClassDeriver:
    """One thread at a time may call `update_classes`. The other methods never wait for it."""

    def __init__(self, service: DetectorService, store: AnnotationStore, images: ImageStore):
        self.errors: dict[str, str] = {}  # By class id: why its latest annotations could not be enrolled.
        self._service, self._store, self._images = service, store, images
        self._class_file = str(service.class_file.resolve())
        self._digests: dict[str, tuple[ClassRecord, str]] = {}
        self._failed: dict[str, _Update] = {}

    def get_digest(self, name: str, record: ClassRecord) -> str:
        cached = self._digests.get(name)
        if not cached or cached[0] is not record:
            cached = self._digests[name] = record, model_access.compute_record_digest(name, record).hex()
        return cached[1]

    def list_foreign_records(self, transaction: Transaction) -> dict[str, ClassRecord]:
        """The class file's records that were neither derived from this store nor adopted by it."""
        records = self._service.records
        owned = self._find_owned_records(transaction, records)
        return {name: record for name, record in records.items() if name not in owned}

    def adopt_records(self, transaction: Transaction, names: Container[str | None]) -> None:
        """Make each foreign record with one of `names` the base of the store's class of that name."""
        for name, record in self.list_foreign_records(transaction).items():
            if name not in names:
                continue
            class_id = ensure_class(transaction, name, record.point_names)["id"]
            sql = "SELECT examples FROM derived_records WHERE class_id = ? ORDER BY revision DESC, rowid DESC"
            history = [_parse_examples(row) for row in transaction.run_query(sql, class_id)]
            own = _find_stored_examples(record, frozenset().union(*history))
            base_id = None
            if len(own) < len(record.stored_examples) or _count_positives(own) < record.examples:
                if own and _count_positives(own) == record.examples:  # A record cannot hold only negatives.
                    del own[next(example for example in own if example.kind == "positive")]
                content = model_access.serialize_record(record.remove_examples(list(own.values()), name))
                base_id = hashlib.sha256(content).hexdigest()
                transaction.put_row("base_records", {"id": base_id, "content": content})
            # A summary that is large enough is taken to extend the last derived record, so no box is enrolled twice.
            is_extension = history and not record.stored_examples and record.examples >= _count_positives(history[0])
            enrolled = history[0] if is_extension else own
            self._remember_record(transaction, self.get_digest(name, record), class_id, base_id, enrolled)

    def is_outdated(self, images: Container[str]) -> bool:
        """Whether `update_classes` would change the class file."""
        with self._store.begin_read() as transaction:
            return bool(self._plan_updates(transaction, self._service.records, images))

    def update_classes(self, images: Container[str]) -> None:
        """Derive each outdated class from its annotations in `images`, and save the class file."""
        with self._service.lock_detector():
            if not self.is_outdated(images):
                return
        self._service.change_classes(lambda detector: self._apply_updates(detector, images), is_undoable=False)

    def clear_failures(self) -> None:
        """Retry the failed classes in the next update, for example after an image file was repaired."""
        self._failed = {}

    def _find_owned_records(self, transaction: Transaction, records: Records) -> dict[str, Row]:
        rows = {name: transaction.get_row("derived_records", self.get_digest(name, r)) for name, r in records.items()}
        return {name: row for name, row in rows.items() if row}

    def _plan_updates(self, transaction: Transaction, records: Records, images: Container[str]) -> list[_Update]:
        owned = self._find_owned_records(transaction, records)
        names = {row["class_id"]: name for name, row in owned.items()}
        updates = []
        for row in transaction.list_classes():
            examples, previous_name = select_examples(transaction, row, images), names.pop(row["id"], None)
            if previous_name is None:  # Undoing the removal of a class restores its base.
                sql = "SELECT * FROM derived_records WHERE class_id = ? AND removed_from = ?"
                previous = next(iter(transaction.run_query(sql, row["id"], self._class_file)), None)
                is_current = not _count_positives(examples) and not previous
                if row["name"] in records and row["name"] not in owned:
                    is_current = is_current and not examples
            else:
                previous = owned[previous_name]
                is_current = previous_name == row["name"] and examples == _parse_examples(previous)
            update = _Update(row["id"], row["name"], examples, previous_name, previous)
            if is_current:
                self.errors.pop(row["id"], None)
            elif self._failed.get(row["id"]) != update:
                updates.append(update)
        return [_Update(class_id, None, frozenset(), name, owned[name]) for class_id, name in names.items()] + updates

    def _apply_updates(self, detector: Detector, images: Container[str]) -> None:
        before = detector.get_class_records()
        with self._store.begin_write() as transaction:
            self.adopt_records(transaction, {row["name"] for row in transaction.list_classes()})
        with self._store.begin_read() as transaction:
            updates = self._plan_updates(transaction, before, images)
        results: list[tuple[_Update, ClassRecord | None]] = []
        for update in updates:
            try:
                results.append((update, self._derive_record(detector, update, before)))
                self.errors.pop(update.class_id, None)
            except (OSError, ValueError) as error:
                self.errors[update.class_id], self._failed[update.class_id] = str(error), update

        replaced = {update.previous_name for update, _ in results}
        records = {name: record for name, record in before.items() if name not in replaced}
        with self._store.begin_write() as transaction:
            for update, record in results:
                base_id = update.previous["base_id"] if update.previous else None
                sql = "UPDATE derived_records SET removed_from = NULL WHERE class_id = ? AND removed_from = ?"
                transaction.run_query(sql, update.class_id, self._class_file)
                if update.name and record:
                    records[update.name] = record
                    digest = self.get_digest(update.name, record)
                    self._remember_record(transaction, digest, update.class_id, base_id, update.examples)
                elif update.previous and base_id:
                    transaction.put_row("derived_records", update.previous | {"removed_from": self._class_file})
        order = dict.fromkeys([*before, *records])
        detector.replace_classes({name: records[name] for name in order if name in records})

    def _derive_record(self, detector: Detector, update: _Update, records: Records) -> ClassRecord | None:
        """Return the class's new record, or None if it has no positive example."""
        if not (name := update.name):
            return None
        record, added = None, update.examples
        if update.previous and update.previous_name:
            enrolled = _parse_examples(update.previous)
            if record := _remove_examples(records[update.previous_name], enrolled - update.examples, name):
                added = update.examples - enrolled
        if not record and update.previous and update.previous["base_id"]:
            with self._store.begin_read() as transaction:
                (row,) = transaction.run_query("SELECT * FROM base_records WHERE id = ?", update.previous["base_id"])
            record = model_access.deserialize_record(row["content"])
        if not added or not (record or _count_positives(added)):
            return record
        others = {key: value for key, value in detector.get_class_records().items() if key != name}
        detector.replace_classes(others | ({name: record} if record else {}))
        self._enroll_examples(detector, name, sorted(added))
        return detector.get_class_records()[name]

    def _enroll_examples(self, detector: Detector, name: str, examples: list[Example]) -> None:
        boxes: dict[str, dict[str, list]] = {"positive": defaultdict(list), "negative": defaultdict(list)}
        for example in examples:
            if not example.keypoints:
                boxes[example.kind][example.image].append(example.box)
        if with_keypoints := [example for example in examples if example.keypoints]:
            instances = [
                (self._images.get_path(e.image), e.box, [point[1:] for point in e.keypoints]) for e in with_keypoints
            ]
            detector.enroll_landmarks(name, instances, [point[0] for point in with_keypoints[0].keypoints])
        positives, negatives = ([(self._images.get_path(n), b) for n, b in each.items()] for each in boxes.values())
        if positives or negatives:
            detector.enroll(name, positives, negatives=negatives)

    def _remember_record(
        self, transaction: Transaction, digest: str, class_id: str, base_id: str | None, examples: Iterable[Example]
    ) -> None:
        row = {"id": digest, "class_id": class_id, "base_id": base_id, "examples": sorted(examples)}
        transaction.put_row("derived_records", row | {"revision": transaction.get_revision(), "removed_from": None})
        transaction.run_query(
            "DELETE FROM derived_records WHERE id IN (SELECT id FROM derived_records "
            "WHERE class_id = ? AND removed_from IS NULL ORDER BY revision DESC, rowid DESC LIMIT -1 OFFSET ?)",
            class_id,
            _MAX_RECORDS_PER_CLASS,
        )
        used_bases = "SELECT base_id FROM derived_records WHERE base_id IS NOT NULL"
        transaction.run_query(f"DELETE FROM base_records WHERE id NOT IN ({used_bases})")


def _parse_examples(row: Row) -> frozenset[Example]:
    return frozenset(map(Example.parse_json, row["examples"]))


def _count_positives(examples: Iterable[Example]) -> int:
    return sum(example.kind == "positive" for example in examples)


def _find_stored_examples(record: ClassRecord, examples: Iterable[Example]) -> dict[Example, int]:
    """Return the index in `record.stored_examples` of each of `examples` that the record stores individually."""
    indices: dict[tuple, list[int]] = defaultdict(list)
    for index, stored in enumerate(record.stored_examples):
        indices[PurePath(stored.image or "").name, stored.kind, stored.box].append(index)
    matches = ((example, indices[PurePath(example.image).name, example.kind, example.box]) for example in examples)
    return {example: candidates.pop() for example, candidates in matches if len(candidates) == 1}


def _remove_examples(record: ClassRecord, examples: Collection[Example], name: str) -> ClassRecord | None:
    """Return `record` without `examples`, or None if that requires enrolling the other examples again."""
    if not examples:
        return record
    indices = _find_stored_examples(record, examples)
    if len(indices) == len(examples) and not any(example.keypoints for example in examples):
        with suppress(LabelError):  # No positive example would remain.
            return record.remove_examples(list(indices.values()), name)
    return None
