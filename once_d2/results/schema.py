"""The one schema of detections as plain data: detections.json, a video's JSON Lines, and the HTTP API.

Coordinates are in pixels of the upright image.
"""

from typing import NotRequired, TypedDict

Detection = TypedDict(
    "Detection",
    {
        "class": str,
        "score": float,
        "box_xyxy": list[float],
        "labels": NotRequired[dict[str, float]],  # Every class that detected the object, by descending score.
        "points": NotRequired[dict[str, list[float]]],  # By landmark name: x, y and score.
        "track_id": NotRequired[int | None],
        "area": NotRequired[int],  # Of the mask.
        "rotated_box": NotRequired[list[float]],  # As in `CroppedMasks.compute_rotated_boxes`.
        "polygons": NotRequired[list[list[float]]],  # As in `CroppedMasks.compute_polygons`.
    },
)


class Detections(TypedDict):
    width: int
    height: int
    detections: list[Detection]
