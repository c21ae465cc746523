"""Selecting the annotations that a class is enrolled from."""

from collections.abc import Container, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple, Self

from .proposals import compute_iou, is_nested
from .store import Row, Transaction

MAX_EXAMPLES = 32  # Positives for each class, and as many negatives.

_NEGATIVE_MAX_IOU = 0.3
_LATEST_SQL = "SELECT * FROM annotations WHERE class_id = ?1 AND status = {} ORDER BY revision DESC LIMIT 1500"
# One box of each image before a second of any. The user's own corrections and the latest edits have priority.
_RANKING_SQL = f"""
SELECT image, status, box, keypoints FROM (
    SELECT *, status = ?2 AS is_manual,
        ROW_NUMBER() OVER (PARTITION BY image ORDER BY status = ?2 DESC, revision DESC, score DESC, id) AS rank
    FROM (SELECT * FROM ({_LATEST_SQL.format("?2")}) UNION ALL SELECT * FROM ({_LATEST_SQL.format("?3")}))
) ORDER BY rank, revision DESC, is_manual DESC, id LIMIT ?4
"""


class Example(NamedTuple):
    image: str
    kind: str  # "positive" or "negative"
    box: tuple[float, ...]
    keypoints: tuple[tuple[str, float, float, int], ...] = ()  # Name, x, y and visibility.

    @classmethod
    def parse_json(cls, values: list) -> Self:
        image, kind, box, keypoints = values
        return cls(image, kind, tuple(box), tuple(map(tuple, keypoints)))


def select_examples(transaction: Transaction, class_row: Row, images: Container[str]) -> frozenset[Example]:
    """Return at most MAX_EXAMPLES positives and as many negatives of a class, from the images named in `images`."""

    def rank_annotations(manual_status: str, other_status: str) -> Iterator[Row]:
        rows = transaction.run_query(_RANKING_SQL, class_row["id"], manual_status, other_status, 8 * MAX_EXAMPLES)
        return (row for row in rows if row["image"] in images)

    @cache
    def list_positive_boxes(image: str) -> list[list[float]]:
        sql = "SELECT box FROM annotations WHERE image = ? AND +class_id = ? AND status IN ('drawn', 'accepted')"
        return [row["box"] for row in transaction.run_query(sql, image, class_row["id"])]

    def is_background(row: Row) -> bool:
        """A detection that was rejected for its extent still shows the class, and would suppress true instances."""
        boxes = list_positive_boxes(row["image"])
        return not any(compute_iou(row["box"], box) > _NEGATIVE_MAX_IOU or is_nested(row["box"], box) for box in boxes)

    examples = set()
    for row in islice(rank_annotations("drawn", "accepted"), MAX_EXAMPLES):
        # The keypoints of an accepted box are the model's own output.
        points = row["keypoints"] if row["keypoints"] and row["status"] == "drawn" else ()
        keypoints = tuple((name, *point) for name, point in zip(class_row["keypoint_names"], points, strict=False))
        examples.add(Example(row["image"], "positive", tuple(row["box"]), keypoints))
    for row in islice(filter(is_background, rank_annotations("rejected", "unaccepted")), MAX_EXAMPLES):
        examples.add(Example(row["image"], "negative", tuple(row["box"])))
    return frozenset(examples)
