"""From unlabeled images to a COCO file that is marked as model-labeled."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.structures import Instances

from once_d2.data.labels.coco import MODEL_LABELED
from once_d2.data.labels.writing import convert_to_coco
from once_d2.data.media.images import load_image
from once_d2.results.reports import create_dataset, create_report

from .concepts import ConceptClassifier, get_rejection_reason
from .detectors import Labeler
from .fusion import fuse_detections


@dataclass(frozen=True)
class AnnotationResult:
    path: Path
    predictions: list[Instances]  # Of each detector.
    merged: Instances  # The fused detections, with no threshold.
    labels: Instances  # The fused detections that reach the threshold.
    concepts: dict[str, float]
    rejection: str | None  # Why the image is excluded, if it is.


@dataclass(frozen=True)
class Annotator:
    class_names: Sequence[str]
    labelers: Sequence[Labeler]
    classifier: ConceptClassifier
    threshold: float

    def __call__(self, path: Path) -> AnnotationResult:
        image = load_image(path)
        predictions = [labeler(image) for labeler in self.labelers]
        merged = fuse_detections(predictions, torch.stack([labeler.class_mask for labeler in self.labelers]))
        labels = merged[merged.scores >= self.threshold]
        concepts, probabilities = self.classifier(image)
        rejection = get_rejection_reason(labels, probabilities, self.class_names)
        return AnnotationResult(path, predictions, merged, labels, concepts, rejection)

    def convert_to_coco(self, results: Sequence[AnnotationResult], directory: Path) -> dict[str, Any]:
        """Return COCO content without the rejected images. File names are relative to the output `directory`."""
        reports: list[dict[str, Any]] = []
        rejected = {}
        for result in results:
            file_name = Path(os.path.relpath(result.path.resolve(), directory.resolve())).as_posix()
            if result.rejection:
                rejected[file_name] = result.rejection
            else:
                report = create_report(result.labels, self.class_names, {})
                reports.append(report | {"image": file_name, "concepts": result.concepts})
        dataset = create_dataset(reports, {name: {} for name in self.class_names})
        coco = convert_to_coco(dataset, [report["image"] for report in reports])
        for image, report in zip(coco["images"], reports, strict=True):
            image["concepts"] = report["concepts"]
        info = {
            "description": "Model-labeled. These boxes have not been reviewed.",
            MODEL_LABELED: [labeler.name for labeler in self.labelers] + [self.classifier.name],
            "threshold": self.threshold,
            "rejected": rejected,
        }
        return coco | {"info": info}
