"""Detection with a fixed set of classes, which later enrollments and removals do not affect."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import batched
from typing import Any

from once_d2.codes.class_store import Classes
from once_d2.data.media.images import ImageLike, copy_mutable_image
from once_d2.results.result import DetectionResult, create_image_reference
from once_d2.utils.progress import show_progress
from once_d2.utils.streaming import prefetch_map

from .keypoints import add_keypoints
from .predictor import Predictor

_CUDA_BATCH_SIZE = 8


@dataclass(frozen=True)
class Snapshot:
    """Any number of threads may use one. `Detector` describes the methods."""

    predictor: Predictor
    classes: Classes

    @property
    def class_names(self) -> list[str]:
        return list(self.classes)

    @property
    def point_names(self) -> dict[str, tuple[str, ...]]:
        return {name: each.record.point_names for name, each in self.classes.items() if each.keypoint_codes}

    def detect(self, image: ImageLike, threshold: float | None = None, *, joint: bool = False) -> DetectionResult:
        threshold = self._resolve_threshold(threshold)
        return self._detect_batch([self._prepare_image(image, preview=True)], threshold, joint)[0]

    def detect_each(
        self, images: Iterable[ImageLike], threshold: float | None = None, *, joint: bool = False, progress: bool = True
    ) -> Iterator[DetectionResult]:
        size = _CUDA_BATCH_SIZE if self.predictor.model.device.type == "cuda" else 1
        threshold = self._resolve_threshold(threshold)
        inputs = prefetch_map(self._prepare_image, map(copy_mutable_image, images), thread_count=size)
        results = (
            each
            for batch in batched(inputs, size, strict=False)
            for each in self._detect_batch(batch, threshold, joint)
        )
        image_count = len(images) if isinstance(images, Sized) else None
        return iter(show_progress(results, "Detecting", "image", image_count, enabled=progress))

    def _prepare_image(self, image: ImageLike, preview: bool = False) -> dict[str, Any]:
        inputs = self.predictor.mapper(image)
        return inputs | {"image_file": create_image_reference(image, inputs["original"] if preview else None)}

    def _resolve_threshold(self, threshold: float | None) -> float:
        threshold = self.predictor.default_threshold if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise ValueError(f"The threshold must be from 0 to 1, got {threshold}.")
        return threshold

    def _detect_batch(self, batch: Sequence[dict[str, Any]], threshold: float, joint: bool) -> list[DetectionResult]:
        detections = self.predictor.detect_batch(batch, self.classes, threshold, joint=joint)
        return [
            DetectionResult.from_instances(
                add_keypoints(self.predictor.model, self.classes, inputs["original"], instances),
                self.class_names,
                inputs["image_file"],
            )
            for inputs, instances in zip(batch, detections, strict=True)
        ]
