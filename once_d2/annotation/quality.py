"""Comparing the fused boxes, and those of each detector, with the ground truth."""

from collections.abc import Sequence
from tempfile import TemporaryDirectory

from detectron2.structures import Instances
from tabulate import tabulate

from once_d2.data import Dataset
from once_d2.errors import LabelError
from once_d2.evaluation import NamedClassEvaluator

from .pipeline import AnnotationResult, Annotator


def format_quality_table(annotator: Annotator, results: Sequence[AnnotationResult], ground_truth: Dataset) -> str:
    """`results` are in the order of `ground_truth.records`. "AP" uses all boxes; "kept" ones reach the threshold."""
    rows = []

    def add_row(name: str, detections: Sequence[Instances], image_indices: Sequence[int]) -> None:
        subset = ground_truth.with_records([ground_truth.records[index] for index in image_indices])
        if subset.get_annotated_classes().intersection(annotator.class_names):
            detections = [detections[index] for index in image_indices]
            kept = [each[each.scores >= annotator.threshold] for each in detections]
            full, thresholded = (_compute_metrics(subset, annotator.class_names, each) for each in (detections, kept))
            kept_columns = [sum(map(len, kept)), thresholded["AP"], thresholded["AR"]]
            rows.append([name, len(image_indices), full["AP"], full["AP50"], *kept_columns])

    if not ground_truth.get_annotated_classes().intersection(annotator.class_names):
        raise LabelError(f"{ground_truth.name} has no box of any class in the vocabulary.")
    all_indices, merged = range(len(results)), [result.merged for result in results]
    for index, labeler in enumerate(annotator.labelers):
        add_row(labeler.name, [result.predictions[index] for result in results], all_indices)
    add_row("merged", merged, all_indices)
    add_row("merged, accepted images", merged, [index for index in all_indices if not results[index].rejection])
    add_row("merged, rejected images", merged, [index for index in all_indices if results[index].rejection])
    headers = ["Boxes", "Images", "AP", "AP50", "Kept", "AP of kept", "AR of kept"]
    return tabulate(rows, headers, "github", floatfmt=".1f")


def _compute_metrics(
    ground_truth: Dataset, class_names: Sequence[str], detections: Sequence[Instances]
) -> dict[str, float]:
    with TemporaryDirectory() as directory:
        evaluator = NamedClassEvaluator(ground_truth, class_names, directory)
        evaluator.reset()
        for index, instances in enumerate(detections):
            evaluator.process([{"image_id": index}], [{"instances": instances}])
        evaluator.evaluate()
    return evaluator.result.mean()
