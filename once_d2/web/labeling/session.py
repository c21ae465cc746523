"""A directory that is being labeled: edits go to the store, and views join the store with the search's results."""

import heapq
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..detector_service import DetectorService
from ..image_store import ImageStore
from .examples import select_examples
from .operations import AddBox, Editor, Operation, SetReviewed
from .proposals import POSITIVE_STATUSES, ProposalRules, compute_uncertainty, make_proposal, select_labels
from .search import BackgroundSearch
from .store import MAX_HISTORY_LENGTH, AnnotationStore, Row, Transaction
from .thresholds import compute_automatic_threshold

_MAX_UNACCEPTED_PER_IMAGE = 100
_COUNTS_SQL = """
SELECT class_id AS id, SUM(status IN ('drawn', 'accepted')) AS positive_count,
    SUM(status IN ('rejected', 'unaccepted')) AS negative_count
FROM annotations WHERE class_id IS NOT NULL GROUP BY class_id
"""


class LabelingSession:
    """No method waits for the detector, so a long search never delays an edit."""

    def __init__(
        self, service: DetectorService, images: ImageStore, store: AnnotationStore, cache: Path, max_cache_bytes: int
    ):
        """`cache` is the directory for features and predictions. `max_cache_bytes` bounds the features."""
        self.service, self.images, self.store = service, images, store
        self.search = BackgroundSearch(service, store, images, cache, max_cache_bytes)
        self._class_statistics: tuple[int, dict[str, Row]] = (-1, {})
        self._summaries: dict[str, tuple[object, Row]] = {}

    def apply_edit(
        self, operations: Sequence[Operation], description: str, image: str | None = None, request_id: str | None = None
    ) -> int:
        """Apply all `operations` as one undoable edit, or none of them. Returns the store's revision.

        Args:
            image: the image to show when the edit is undone or redone.
            request_id: a repeated id has no effect, so a client can resend a request whose response it missed.
        """
        with self.store.begin_write() as transaction:
            if _register_request(transaction, request_id):
                names = {getattr(each, key, None) for each in operations for key in ("class_name", "new_name")}
                rules = self.get_rules(transaction)
                self._adopt_classes(transaction, names)
                editor = Editor(transaction, cache(self.images.read_size), self._get_detections)
                for operation in operations:
                    if isinstance(operation, SetReviewed) and operation.is_reviewed:
                        self._add_unaccepted_boxes(transaction, editor, operation.image, rules)
                    editor.apply_operation(operation)
                transaction.record_edit(description, image)
            revision = transaction.get_revision()
        self.search.notify_change()
        return revision

    def replay_edit(self, *, is_redo: bool, request_id: str | None = None) -> Row:
        """Undo or redo one edit. Returns the store's "revision", and any such edit's "description" and "image"."""
        with self.store.begin_write() as transaction:
            entry = transaction.replay_edit(is_redo=is_redo) if _register_request(transaction, request_id) else None
            result = (entry or {}) | {"revision": transaction.get_revision()}
        self.search.notify_change()
        return result

    def get_rules(self, transaction: Transaction) -> ProposalRules:
        classes = self._list_classes(transaction)
        return ProposalRules(
            {row["name"]: row["threshold"] or row["automatic_threshold"] for row in classes},
            {row["name"]: row["keypoint_names"] for row in classes},
            transaction.get_setting("is_multi_label", False),
        )

    def list_proposals(self, transaction: Transaction, image: str, rules: ProposalRules) -> list[Row]:
        """The image's proposals in descending order of score, including those below their class's threshold."""
        prediction, row = self.search.get_prediction(image), transaction.get_row("images", image)
        if not prediction or (row and row["is_reviewed"]):
            return []
        pairs = select_labels(prediction.detections, transaction.list_annotations(image), rules)
        return sorted((make_proposal(image, *pair, rules) for pair in pairs), key=lambda each: -each["score"])

    def get_state(self, image: str | None) -> Row:
        """Everything that the page shows apart from the list of images."""
        search = self.search
        search_revision, classes_revision = search.revision, search.store_revision
        with self.store.begin_read() as transaction:
            revision, rules = transaction.get_revision(), self.get_rules(transaction)
            reviewed = transaction.list_reviewed_images()
            unreviewed = [name for name in search.signatures if name not in reviewed]
            return {
                "revision": revision,
                "search_revision": search_revision,
                "store_path": str(self.store.path),
                "class_file": str(self.service.class_file.absolute()),
                "default_threshold": self.service.default_threshold,
                "is_multi_label": rules.is_multi_label,
                "undo": transaction.get_history_entry(is_undone=False),
                "redo": transaction.get_history_entry(is_undone=True),
                "classes": self._describe_classes(transaction),
                "search": {
                    "has_classes": search.has_classes,
                    "is_learning": classes_revision != revision,
                    "is_paused": search.is_paused,
                    "activity": search.activity,
                    "error": search.error,
                    "image_count": len(search.signatures),
                    "unreviewed_count": len(unreviewed),
                    "searched_count": sum(map(search.is_up_to_date, unreviewed)),
                },
                "image": image and self._describe_image(transaction, image, rules, image in reviewed),
            }

    def list_image_states(self) -> list[Row]:
        """For each image: its search "status", its counts of boxes and proposals, and its "uncertainty"."""
        with self.store.begin_read() as transaction:
            rules = self.get_rules(transaction)
            reviews = {
                row["id"]: row["revision"] for row in transaction.run_query("SELECT * FROM images WHERE is_reviewed")
            }
            sql = "SELECT image, COUNT(*) AS count FROM annotations WHERE status IN (?, ?) GROUP BY image"
            box_counts = {row["image"]: row["count"] for row in transaction.run_query(sql, *POSITIVE_STATUSES)}
            annotations = _list_unreviewed_annotations(transaction)
        return [
            {
                "name": name,
                "status": "reviewed" if name in reviews else self._get_search_status(name),
                "review_revision": reviews.get(name),
                "box_count": box_counts.get(name, 0),
            }
            | self._summarize_proposals(name, () if name in reviews else self._get_detections(name), annotations, rules)
            for name in self.search.signatures
        ]

    def list_class_proposals(self, class_name: str, offset: int, limit: int) -> Row:
        """A page of one class's proposals over all unreviewed images, in descending order of score."""
        with self.store.begin_read() as transaction:
            rules, annotations = self.get_rules(transaction), _list_unreviewed_annotations(transaction)
            reviewed = transaction.list_reviewed_images()
        matches = [
            (name, detection)
            for name in self.search.signatures
            if name not in reviewed
            for detection, label in select_labels(self._get_detections(name), annotations.get(name, ()), rules)
            if label == class_name
        ]
        best = heapq.nlargest(offset + limit, matches, key=lambda match: match[1]["labels"][class_name])
        return {"total": len(matches), "items": [make_proposal(*match, class_name, rules) for match in best[offset:]]}

    def list_class_annotations(self, class_name: str, is_positive: bool, offset: int, limit: int) -> Row:
        """A page of one class's positives or negatives, latest first. "is_enrolled" marks those in the class."""
        condition = f"class_id = ? AND status {'' if is_positive else 'NOT'} IN ('drawn', 'accepted')"
        with self.store.begin_read() as transaction:
            if not (class_row := transaction.find_class(class_name)):
                return {"total": 0, "items": []}
            enrolled = {(e.image, e.box) for e in select_examples(transaction, class_row, self.search.signatures)}
            (count,) = transaction.run_query(
                f"SELECT COUNT(*) AS total FROM annotations WHERE {condition}", class_row["id"]
            )
            sql = f"SELECT * FROM annotations WHERE {condition} ORDER BY revision DESC, rowid LIMIT ? OFFSET ?"
            rows = transaction.run_query(sql, class_row["id"], limit, offset)
        return count | {"items": [row | {"is_enrolled": (row["image"], tuple(row["box"])) in enrolled} for row in rows]}

    def _get_detections(self, image: str) -> list[Row]:
        prediction = self.search.get_prediction(image)
        return prediction.detections if prediction else []

    def _add_unaccepted_boxes(self, transaction: Transaction, editor: Editor, image: str, rules: ProposalRules) -> None:
        """The user states that `image` is completely labeled, so its remaining proposals are false positives."""
        proposals = self.list_proposals(transaction, image, rules)[:_MAX_UNACCEPTED_PER_IMAGE]
        self._adopt_classes(transaction, {proposal["class_name"] for proposal in proposals})
        for proposal in proposals:
            editor.apply_operation(AddBox.model_validate(proposal | {"status": "unaccepted", "keypoints": None}))

    def _adopt_classes(self, transaction: Transaction, names: set) -> None:
        """Adoption is not part of the edit: undoing it would remove the classes from the class file."""
        change_count = len(transaction.changes)
        self.search.deriver.adopt_records(transaction, names)
        del transaction.changes[change_count:]

    def _list_classes(self, transaction: Transaction) -> list[Row]:
        """The store's classes, then those that are only in the class file, each with its statistics."""
        classes = {row["name"]: row for row in transaction.list_classes()}
        for name, record in self.search.deriver.list_foreign_records(transaction).items():
            row = {"id": None, "name": name, "position": len(classes), "threshold": None}
            classes.setdefault(name, row | {"keypoint_names": list(record.point_names)})
        statistics, default = self._get_class_statistics(transaction), self.service.default_threshold
        empty = {"positive_count": 0, "negative_count": 0, "automatic_threshold": default}
        return [row | empty | statistics.get(row["id"], {}) for row in classes.values()]

    def _get_class_statistics(self, transaction: Transaction) -> dict[str, Row]:
        """By class id. They are cached for the store's revision, so `transaction` must have no uncommitted edit."""
        revision, statistics = self._class_statistics
        if revision != transaction.get_revision():
            statistics, default = {}, self.service.default_threshold
            for row in transaction.run_query(_COUNTS_SQL):
                threshold = compute_automatic_threshold(transaction, row["id"], default)
                statistics[row["id"]] = row | {"automatic_threshold": threshold}
            self._class_statistics = transaction.get_revision(), statistics
        return statistics

    def _describe_classes(self, transaction: Transaction) -> list[Row]:
        records, errors = self.service.records, self.search.deriver.errors
        return [
            row
            | {"enrolled_count": records[row["name"]].examples if row["name"] in records else 0}
            | {"error": errors.get(row["id"])}
            for row in self._list_classes(transaction)
        ]

    def _describe_image(self, transaction: Transaction, image: str, rules: ProposalRules, is_reviewed: bool) -> Row:
        is_up_to_date = self.search.is_up_to_date(image)  # Read first: the result can only become newer.
        prediction = self.search.get_prediction(image)
        return {
            "name": image,
            "is_reviewed": is_reviewed,
            "status": self._get_search_status(image),
            "is_up_to_date": is_up_to_date,
            "error": prediction and prediction.error,
            "annotations": transaction.list_annotations(image),
            "proposals": self.list_proposals(transaction, image, rules),
        }

    def _get_search_status(self, image: str) -> str:
        prediction = self.search.get_prediction(image)
        return "pending" if not prediction else "failed" if prediction.error else "searched"

    def _summarize_proposals(
        self, image: str, detections: Sequence[Row], annotations: dict[str, list[Row]], rules: ProposalRules
    ) -> Row:
        """Cached for each image, because the page asks for all images after every change."""
        inputs = detections, annotations.get(image, ()), rules
        cached_inputs, summary = self._summaries.get(image, (None, {}))
        if inputs != cached_inputs:
            scores = [(each["labels"][label], rules.thresholds[label]) for each, label in select_labels(*inputs)]
            summary = {
                "proposal_count": sum(score >= threshold for score, threshold in scores),
                "uncertainty": round(sum(compute_uncertainty(*pair) for pair in scores), 3),
            }
            self._summaries[image] = inputs, summary
        return summary


def _list_unreviewed_annotations(transaction: Transaction) -> dict[str, list[Row]]:
    rows = transaction.run_query("SELECT id FROM images WHERE NOT is_reviewed")
    return {row["id"]: transaction.list_annotations(row["id"]) for row in rows}


def _register_request(transaction: Transaction, request_id: str | None) -> bool:
    """Return whether the request is new."""
    if request_id is None:
        return True
    revision = transaction.get_revision()
    transaction.run_query("DELETE FROM requests WHERE revision < ?", revision - MAX_HISTORY_LENGTH)
    return bool(
        transaction.run_query("INSERT OR IGNORE INTO requests VALUES (?, ?) RETURNING id", request_id, revision)
    )
