"""The routes that change the class file directly and run the detector, without the annotation store."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response
from torch import Tensor

from once_d2.data.labels.writing import write_labels
from once_d2.detector import Detector
from once_d2.errors import ImageError, LabelError
from once_d2.results.drawing import create_heatmap_overlay
from once_d2.results.reports import Report, create_dataset, get_categories
from once_d2.results.schema import Detections

from .decoding import DecodeQueue
from .labeling.session import LabelingSession
from .routes_images import IMAGE_BODY, encode_image
from .schemas import Boxes, Classes, ClassSummary, KeypointExample

Threshold = Annotated[float | None, Query(ge=0, le=1, description="the minimum score; by default the model's")]

_DETECTIONS_RESPONSE: dict[str, Any] = {"response_model": Detections, "response_model_exclude_none": True}
_HEATMAP_SCALE = 12  # Pixels for each feature-map location.


def create_class_routes(session: LabelingSession, queue: DecodeQueue) -> APIRouter:
    routes, service = APIRouter(), session.service

    def change_with_image(image: str, edit: Callable[[Detector, Path], object]) -> Classes:
        queue.run_on_file(
            session.images.get_path(image), lambda path: service.change_classes(lambda detector: edit(detector, path))
        )
        return list_classes()

    @routes.get("/classes")
    def list_classes() -> Classes:
        with service.lock_detector():
            return Classes(
                classes=[
                    ClassSummary(name=name, examples=record.examples, points=list(record.point_names))
                    for name, record in service.records.items()
                ],
                revision=service.revision,
                default_threshold=service.default_threshold,
                can_undo=service.can_undo,
            )

    @routes.post("/examples")
    def add_examples(body: Boxes) -> Classes:
        """Enroll a class, or add examples to it."""
        return change_with_image(body.image, lambda detector, path: detector.enroll(body.name, [(path, body.boxes)]))

    @routes.post("/negatives")
    def add_negatives(body: Boxes) -> Classes:
        """Add boxes that do not show the class."""
        return change_with_image(
            body.image, lambda detector, path: detector.enroll(body.name, negatives=[(path, body.boxes)])
        )

    @routes.post("/landmarks")
    def add_landmarks(body: KeypointExample) -> Classes:
        """Add one instance as an example, with its landmarks."""

        def enroll_instance(detector: Detector, path: Path) -> None:
            detector.enroll_landmarks(body.name, [(path, body.box, body.points)], body.point_names)

        return change_with_image(body.image, enroll_instance)

    @routes.delete("/classes")
    def remove_class(name: str) -> Classes:
        """Remove a class that has no boxes in the annotation store."""
        if session.list_class_annotations(name, True, 0, 1)["total"]:
            raise LabelError(f"{name!r} is derived from annotations. Send a remove_class operation to /api/edits.")
        service.change_classes(lambda detector: detector.remove(name))
        return list_classes()

    @routes.post("/undo")
    def undo_change() -> Classes:
        """Undo the last change through /examples, /negatives, /landmarks or /classes, whichever client made it."""
        service.undo_change()
        return list_classes()

    @routes.get("/class-file", response_class=Response)
    def download_class_file() -> Response:
        session.search.update_classes()
        return _make_download(service.class_file.read_bytes(), "classes.safetensors")

    return routes


def create_detection_routes(session: LabelingSession, queue: DecodeQueue) -> APIRouter:
    routes, service, images = APIRouter(), session.service, session.images

    @routes.get("/detections", **_DETECTIONS_RESPONSE)
    def detect_in_stored_image(image: str, threshold: Threshold = None) -> Report:
        return queue.run_on_file(images.get_path(image), lambda path: service.detect_in_file(path, threshold))

    @routes.post("/detections", openapi_extra=IMAGE_BODY, **_DETECTIONS_RESPONSE)
    async def detect_in_request_body(request: Request, threshold: Threshold = None) -> Report:
        """The body is an image file, which is not saved."""
        return await queue.run_on_body(request, lambda body: service.detect_in_image(body, threshold))

    @routes.get("/heatmap", response_class=Response)
    def get_heatmap(image: str, name: str) -> Response:
        """A PNG to overlay on the image."""

        def compute_heatmap(path: Path) -> Tensor:
            with service.lock_detector() as detector:
                return detector.heatmap(name, path)

        heatmap = queue.run_on_file(images.get_path(image), compute_heatmap)
        overlay = create_heatmap_overlay(
            heatmap, (_HEATMAP_SCALE * heatmap.shape[1], _HEATMAP_SCALE * heatmap.shape[0])
        )
        return Response(encode_image(overlay, "png"), media_type="image/png")

    @routes.get("/export", response_class=Response)
    def download_detections(
        format: Literal["json", "coco", "yolo", "voc", "csv"] = "json", threshold: Threshold = None
    ) -> Response:
        """The model's detections in every image: detections.json, or a ZIP of labels. Both list unreadable images."""
        reports: list[Report] = []
        errors = []
        for name in images.list_names():
            try:
                reports.append({"image": name} | detect_in_stored_image(name, threshold))
            except ImageError as error:
                errors.append({"image": name, "error": str(error)})
        if format == "json":
            return _make_download(json.dumps(reports + errors, indent=1).encode(), "detections.json")
        detected: dict[str, Any] = {each["class"]: {} for report in reports for each in report["detections"]}
        categories = get_categories(service.records)
        dataset = create_dataset(reports, categories | detected | categories)  # A class may be removed by now.
        with TemporaryDirectory() as temporary:
            write_labels(dataset, directory := Path(temporary, format), format, ".", "once_d2")
            if errors:
                (directory / "unreadable.log").write_text("".join(f"{each['error']}\n" for each in errors), "utf-8")
            archive = Path(shutil.make_archive(str(directory), "zip", directory))
            return _make_download(archive.read_bytes(), archive.name)

    return routes


def _make_download(content: bytes, file_name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")
