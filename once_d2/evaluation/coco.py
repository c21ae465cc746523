"""COCO box AP and AR, with the model's classes matched to the dataset's by name."""

import contextlib
import io
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from detectron2.data import MetadataCatalog, build_detection_test_loader
from detectron2.evaluation import COCOEvaluator, inference_context, inference_on_dataset
from pycocotools.cocoeval import COCOeval
from tqdm import tqdm

from once_d2.codes.class_store import Classes
from once_d2.data.dataset import Dataset, Record, load_record_image
from once_d2.data.labels.writing import convert_to_coco
from once_d2.errors import LabelError
from once_d2.inference.predictor import Predictor
from once_d2.utils.compat import HAS_FAST_COCO_EVAL
from once_d2.utils.files import write_atomically

from .matching import evaluate_all_detections
from .metrics import EvaluationResult


@contextlib.contextmanager
def register_ground_truth(dataset: Dataset) -> Iterator[str]:
    """Register `dataset` for a COCOEvaluator under a temporary name, with images and classes numbered from 0."""
    numbered = replace(
        dataset,
        records=[record | {"image_id": index} for index, record in enumerate(dataset.records)],
        categories={name: {"id": index} for index, name in enumerate(dataset.class_names)},
    )
    name = f"once_d2_{uuid.uuid4().hex}"  # Metadata is write-once.
    ground_truth = convert_to_coco(numbered, [record["file_name"] for record in dataset.records])
    annotations = (annotation for record in dataset.records for annotation in record["annotations"])
    for entry, annotation in zip(ground_truth["annotations"], annotations, strict=True):
        if annotation.get("difficult"):
            entry |= {"difficult": 1, "iscrowd": 1}
    with TemporaryDirectory() as directory:
        json_file = Path(directory, "ground_truth.json")
        json_file.write_text(json.dumps(ground_truth))
        MetadataCatalog.get(name).set(json_file=str(json_file), thing_classes=dataset.class_names)
        yield name
    MetadataCatalog.remove(name)


class NamedClassEvaluator(COCOEvaluator):
    """Evaluates the classes common to `dataset` and the model. An input's "image_id" indexes `dataset.records`.

    The ground truth is rebuilt for those classes: COCOEvaluator caches it by dataset name and matches classes by index,
    and either gives wrong metrics with no error. The predictions written to `output_dir` have the dataset's ids.
    """

    def __init__(self, dataset: Dataset, model_classes: Sequence[str], output_dir: str | os.PathLike):
        common_classes = dataset.get_annotated_classes().intersection(model_classes)
        if not common_classes:
            raise LabelError(f"{dataset.name} has no box of any class that the detector has.")
        ids = dict(zip(dataset.class_names, dataset.get_class_ids(), strict=True))
        dataset = dataset.select_classes(common_classes)
        self._class_ids = [ids[name] for name in dataset.class_names]
        self._class_names = dataset.class_names
        self.result = EvaluationResult({})  # Filled by `evaluate`, in the main process.
        self._dataset_ids = torch.tensor(
            [dataset.class_names.index(n) if n in common_classes else -1 for n in model_classes]
        )

        self._results_file = Path(output_dir, "coco_instances_results.json")
        self._image_ids = [record.get("image_id", index) for index, record in enumerate(dataset.records)]

        with register_ground_truth(dataset) as name:
            super().__init__(name, tasks=("bbox",), use_fast_impl=HAS_FAST_COCO_EVAL)

    def process(self, inputs: list[Record], outputs: list[Record]) -> None:
        renumbered = []
        for output in outputs:
            detections = output["instances"].to("cpu")
            detections.pred_classes = self._dataset_ids[detections.pred_classes]
            renumbered.append({"instances": detections[detections.pred_classes >= 0]})
        super().process(inputs, renumbered)

    def evaluate(self, img_ids: Sequence[int] | None = None) -> dict[str, dict[str, float]]:
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
            return super().evaluate(img_ids)

    def _eval_predictions(self, predictions: list[Record], img_ids: Sequence[int] | None = None) -> None:
        results = [
            result
            | {"image_id": self._image_ids[result["image_id"]], "category_id": self._class_ids[result["category_id"]]}
            for prediction in predictions
            for result in prediction["instances"]
        ]
        write_atomically(self._results_file, json.dumps(results).encode())
        super()._eval_predictions(predictions, img_ids)

    def _derive_coco_results(self, coco_eval: Any, iou_type: str, class_names: Any = None) -> dict[str, float]:
        if coco_eval is None:
            # Nothing was detected, which pycocotools cannot load. A box with no area matches nothing.
            placeholder = self._coco_api.loadRes([{"image_id": 0, "category_id": 0, "bbox": [0, 0, 0, 0], "score": 0}])
            coco_eval = COCOeval(self._coco_api, placeholder, iou_type)
            coco_eval.evaluate()
            coco_eval.accumulate()
        self.result = EvaluationResult.from_coco(evaluate_all_detections(coco_eval), coco_eval, self._class_names)
        return self.result.flatten(added=())


def evaluate_model(
    predictor: Predictor, classes: Classes, dataset: Dataset, output_dir: str | os.PathLike
) -> EvaluationResult:
    """Evaluate those of `classes` that `dataset` has. With several processes, the main one gets the result."""
    annotated = dataset.get_annotated_classes()
    classes = {name: parameters for name, parameters in classes.items() if name in annotated}

    def load_inputs(index: int) -> Record:
        return predictor.mapper(load_record_image(dataset.records[index])) | {"image_id": index}

    def detect_classes(batch: list[Record]) -> list[Record]:
        return [{"instances": instances} for instances in predictor.detect_batch(batch, classes)]

    with inference_context(predictor.model):
        evaluator = NamedClassEvaluator(dataset, list(classes), output_dir)
        loader = build_detection_test_loader(list(range(len(dataset.records))), mapper=load_inputs)
        progress = tqdm(loader, "Evaluating", unit="image", disable=None, leave=False)
        inference_on_dataset(detect_classes, progress, evaluator)
    return evaluator.result
