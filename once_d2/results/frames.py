"""The results of video frames, and writing them as MOTChallenge and COCO labels."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from PIL import Image

from once_d2.data.labels.writing import convert_to_coco
from once_d2.utils.files import open_atomic, write_atomically

from .reports import Report, create_dataset, create_report
from .result import DetectionResult


@dataclass(frozen=True)
class FrameResult:
    index: int  # In the video, from 0. Frames that a stride skips are counted.
    seconds: float  # Since the first frame.
    image: Image.Image
    detections: DetectionResult
    point_names: Mapping[str, Sequence[str]]  # For each class that has landmarks.

    def draw(self) -> Image.Image:
        """A copy of the frame with its detections."""
        return self.detections.draw(self.image)

    def to_report(self) -> Report:
        """The frame's line of a .detections.jsonl file. It holds no pixels."""
        report = create_report(self.detections, self.detections.class_names, self.point_names)
        return {"frame": self.index, "seconds": round(self.seconds, 3)} | report


def write_mot(reports: Iterable[Report], class_names: Sequence[str], path: str | os.PathLike) -> None:
    """Write the tracked detections of `FrameResult.to_report` entries atomically, as MOTChallenge rows.

    A row is frame, track id, left, top, width, height, score, class, -1, -1. Frames, pixels and classes count from 1.
    """
    class_ids = {name: class_id for class_id, name in enumerate(class_names, 1)}
    with open_atomic(path) as temporary_path, open(temporary_path, "w") as file:
        for report in reports:
            for detection in report["detections"]:
                if (track_id := detection.get("track_id")) is not None:
                    x0, y0, x1, y1 = detection["box_xyxy"]
                    box = (f"{value:.2f}" for value in (x0 + 1, y0 + 1, x1 - x0, y1 - y0))
                    class_id = class_ids[detection["class"]]
                    print(report["frame"] + 1, track_id, *box, detection["score"], class_id, -1, -1, sep=",", file=file)


def write_coco(
    reports: Iterable[Report], class_names: Sequence[str], path: str | os.PathLike, model_name: str = "once_d2"
) -> None:
    """Write `FrameResult.to_report` entries atomically, as COCO JSON with a `track_id` in tracked annotations.

    Frame 0 is the image frame_000000.png, with id 1. The frames themselves are not written.
    """
    entries: list[Report] = [
        each | {"image": f"frame_{each['frame']:06d}.png", "image_id": each["frame"] + 1} for each in reports
    ]
    categories: dict[str, dict] = {name: {} for name in class_names}
    for detection in (each for entry in entries for each in entry["detections"] if "points" in each):
        categories[detection["class"]] = {"keypoints": list(detection["points"])}
    coco = convert_to_coco(create_dataset(entries, categories), [entry["image"] for entry in entries], model_name)
    write_atomically(path, json.dumps(coco).encode())
