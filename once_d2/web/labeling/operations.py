"""The operations that make up an edit of the annotation store. Coordinates are in pixels of the upright image."""

import uuid
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from once_d2 import limits
from once_d2.codes.records import resolve_name
from once_d2.data.boxes import validate_boxes
from once_d2.data.keypoints import validate_keypoint_names, validate_keypoints
from once_d2.errors import LabelError

from .proposals import POSITIVE_STATUSES, compute_iou, find_detection_score
from .store import Row, Transaction

Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
Keypoint = tuple[FiniteFloat, FiniteFloat, Literal[0, 1, 2]]
Identifier = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]

MIN_THRESHOLD = 0.01
_DUPLICATE_IOU = 0.9
_OVERLAP_SQL = """
SELECT box, status FROM annotations WHERE image = ? AND +class_id = ?
AND box ->> 2 > ? AND box ->> 3 > ? AND box ->> 0 < ? AND box ->> 1 < ?
"""


def create_id() -> str:
    return uuid.uuid4().hex


class AddBox(BaseModel):
    """Has no effect if the id exists, or if the image has the same labeled box."""

    type: Literal["add_box"] = "add_box"
    id: Identifier = Field(default_factory=create_id)
    image: str
    box: Box = Field(description="x0, y0, x1, y1")
    class_name: str | None = Field(default=None, description="a new name creates a class; null makes a draft")
    status: Literal["drawn", "accepted", "rejected", "unaccepted"] = "drawn"
    keypoints: list[Keypoint] | None = Field(
        default=None, description="x, y and visibility of each of the class's keypoints"
    )
    score: FiniteFloat | None = None
    proposal_box: Box | None = Field(default=None, description="the detection that this box replaces")


class UpdateBox(BaseModel):
    """Changes the fields that are given."""

    type: Literal["update_box"] = "update_box"
    id: Identifier
    box: Box | None = None
    class_name: str | None = None
    keypoints: list[Keypoint] | None = None
    status: Literal["drawn", "accepted", "rejected"] = "drawn"


class DeleteBox(BaseModel):
    type: Literal["delete_box"] = "delete_box"
    id: Identifier


class SetReviewed(BaseModel):
    type: Literal["set_reviewed"] = "set_reviewed"
    image: str
    is_reviewed: bool = True


class UpdateClass(BaseModel):
    """Changes the fields that are given. A new `class_name` creates a class."""

    type: Literal["update_class"] = "update_class"
    class_name: str
    new_name: str | None = None
    threshold: float | None = Field(default=None, ge=MIN_THRESHOLD, le=1, description="null selects the automatic one")
    keypoint_names: list[str] | None = None


class RemoveClass(BaseModel):
    """Also deletes the class's boxes."""

    type: Literal["remove_class"] = "remove_class"
    class_name: str


class SetMultiLabel(BaseModel):
    type: Literal["set_multi_label"] = "set_multi_label"
    is_enabled: bool


Operation = AddBox | UpdateBox | DeleteBox | SetReviewed | UpdateClass | RemoveClass | SetMultiLabel


def ensure_class(transaction: Transaction, name: str, keypoint_names: Sequence[str] = ()) -> Row:
    """Return the class `name`, which is created with `keypoint_names` if the store lacks it."""
    if row := transaction.find_class(name) or transaction.find_class(name := resolve_name(name, ())):
        return row
    classes = transaction.list_classes()
    limits.check_limit("The number of classes", len(classes) + 1, limits.CLASSES)
    position = classes[-1]["position"] + 1 if classes else 0
    row = {"id": create_id(), "name": name, "position": position, "threshold": None}
    transaction.put_row("classes", row := row | {"keypoint_names": list(keypoint_names)})
    return row


class Editor:
    """Validates operations and applies them to a transaction."""

    def __init__(
        self,
        transaction: Transaction,
        get_image_size: Callable[[str], tuple[int, int]],
        get_detections: Callable[[str], Sequence[Row]] = lambda _: (),
    ):
        """The functions return an image's height and width, and its latest detections, by its name."""
        self._get_detections = get_detections
        self._transaction, self._get_image_size = transaction, get_image_size
        self._revision = transaction.get_revision() + 1

    def apply_operation(self, operation: Operation) -> None:
        """Raises LabelError, or the error of `get_image_size`, if `operation` is invalid."""
        getattr(self, f"_{operation.type}")(operation)

    def _add_box(self, operation: AddBox) -> None:
        if self._transaction.get_row("annotations", operation.id):
            return
        if operation.class_name is None and operation.status != "drawn":
            raise LabelError(f"A box with status {operation.status!r} needs a class_name.")
        row = operation.model_dump(mode="json", exclude={"type", "class_name"}) | {"class_id": None}
        row = self._validate_annotation(row, operation.class_name)
        (total,) = self._transaction.run_query("SELECT COUNT(*) AS n FROM annotations WHERE image = ?", operation.image)
        limits.check_limit(f"{operation.image}: the number of boxes", total["n"] + 1, limits.BOXES_PER_IMAGE)
        overlapping = self._transaction.run_query(_OVERLAP_SQL, operation.image, row["class_id"], *row["box"])
        if not any(_is_duplicate(row, other) for other in overlapping):
            self._transaction.put_row("annotations", row)

    def _update_box(self, operation: UpdateBox) -> None:
        if not (row := self._transaction.get_row("annotations", operation.id)):
            raise LabelError(f"The box {operation.id} no longer exists.")
        row |= operation.model_dump(mode="json", exclude={"type", "class_name"}, exclude_none=True)
        self._transaction.put_row("annotations", self._validate_annotation(row, operation.class_name))

    def _delete_box(self, operation: DeleteBox) -> None:
        self._transaction.delete_row("annotations", operation.id)

    def _set_reviewed(self, operation: SetReviewed) -> None:
        for annotation in self._transaction.list_annotations(operation.image):
            if operation.is_reviewed and not annotation["class_id"]:
                raise LabelError(f"{operation.image} has a box without a class. Name or delete it first.")
            if not operation.is_reviewed and annotation["status"] == "unaccepted":
                self._transaction.delete_row("annotations", annotation["id"])
        image = self._ensure_image(operation.image)
        if image["is_reviewed"] != operation.is_reviewed:
            self._transaction.put_row(
                "images", image | {"is_reviewed": operation.is_reviewed, "revision": self._revision}
            )

    def _update_class(self, operation: UpdateClass) -> None:
        row = dict(ensure_class(self._transaction, operation.class_name))
        if operation.new_name is not None:
            name = resolve_name(operation.new_name, ())
            if name != row["name"] and self._transaction.find_class(name):
                raise LabelError(f"Cannot rename {row['name']!r}: a class {name!r} exists.")
            row["name"] = name
        if "threshold" in operation.model_fields_set:
            row["threshold"] = operation.threshold
        if (names := operation.keypoint_names) is not None:
            limits.check_limit(f"The number of keypoints of {row['name']!r}", len(names), limits.POINTS_PER_CLASS)
            self._remap_keypoints(row, validate_keypoint_names(names, repr(row["name"])))
            row["keypoint_names"] = names
        self._transaction.put_row("classes", row)

    def _remove_class(self, operation: RemoveClass) -> None:
        if row := self._transaction.find_class(operation.class_name):
            for annotation in self._transaction.run_query("SELECT id FROM annotations WHERE class_id = ?", row["id"]):
                self._transaction.delete_row("annotations", annotation["id"])
            self._transaction.delete_row("classes", row["id"])

    def _set_multi_label(self, operation: SetMultiLabel) -> None:
        self._transaction.put_row("settings", {"id": "is_multi_label", "value": operation.is_enabled})

    def _remap_keypoints(self, class_row: Row, names: Sequence[str]) -> None:
        """Keypoints follow their names. A new name at the index of a removed one is a rename."""
        old_names = class_row["keypoint_names"]
        renamed = {new: old for new, old in zip(names, old_names, strict=False) if old not in names}
        sources = [name if name in old_names else renamed.get(name) for name in names]
        sql = "SELECT * FROM annotations WHERE class_id = ? AND keypoints IS NOT NULL"
        for row in self._transaction.run_query(sql, class_row["id"]):
            by_name = dict(zip(old_names, row["keypoints"], strict=True))
            if used := [name for name, point in by_name.items() if point[2] and name not in sources]:
                raise LabelError(f"Cannot remove the landmark {used[0]!r}: it is labeled in {row['image']}.")
            self._transaction.put_row("annotations", row | {"keypoints": [by_name.get(s, [0, 0, 0]) for s in sources]})

    def _ensure_image(self, name: str) -> Row:
        if not (row := self._transaction.get_row("images", name)):
            height, width = self._get_image_size(name)
            row = {"id": name, "width": width, "height": height, "is_reviewed": False, "revision": self._revision}
            self._transaction.put_row("images", row)
        return row

    def _validate_annotation(self, row: Row, class_name: str | None) -> Row:
        """Return `row` with its box clipped to the image, in the class `class_name` if that is given."""
        image = self._ensure_image(row["image"])
        (box,) = validate_boxes(np.array([row["box"]]), image["height"], image["width"], row["image"])
        previous = class_row = self._transaction.get_row("classes", row["class_id"])
        if class_name is not None:
            class_row = ensure_class(self._transaction, class_name)
            if row["status"] == "drawn" and class_row != previous:  # For the automatic threshold.
                row["score"] = find_detection_score(self._get_detections(row["image"]), box.tolist(), class_row["name"])
        names = class_row["keypoint_names"] if class_row else []
        keypoints = None if previous and previous["keypoint_names"] != names else row["keypoints"]
        if keypoints:
            points = validate_keypoints(keypoints, box, len(names), row["image"]).round(2).tolist()
            keypoints = [[x, y, int(visibility)] for x, y, visibility in points]
        return row | {
            "box": box.round(2).tolist(),
            "class_id": class_row and class_row["id"],
            "keypoints": keypoints if keypoints and any(point[2] for point in keypoints) else None,
            "revision": self._revision,
        }


def _is_duplicate(first: Row, second: Row) -> bool:
    is_same_kind = (first["status"] in POSITIVE_STATUSES) == (second["status"] in POSITIVE_STATUSES)
    return is_same_kind and compute_iou(first["box"], second["box"]) >= _DUPLICATE_IOU
