"""`once evaluate`"""

import argparse
import logging
import math

from once_d2.data import Dataset
from once_d2.data.checks import check_disjoint, check_not_enrolled
from once_d2.data.keypoints import get_keypoint_names
from once_d2.detector import Detector
from once_d2.evaluation import evaluate_model
from once_d2.evaluation.keypoint_inference import evaluate_keypoints
from once_d2.evaluation.keypoints import OKS_METRICS
from once_d2.utils.files import check_output_directory

from . import common

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    if args.support and args.classes:
        raise ValueError("Give --support or --classes, not both.")
    if not args.support and (args.shots is not None or args.source):
        raise ValueError("--shots and --source apply to --support.")
    common.check_sampling_options(args)
    check_output_directory(args.output)
    if args.support:
        args.support.stat()  # Raises if it is absent.
    elif args.classes or not args.base_classes:
        common.check_class_file_exists(common.get_class_file_path(args))
    test = common.read_split(args.labels, args.image_root, args.split)
    detector = _enroll_support(args, test) if args.support else common.load_detector_with_classes(args)
    if not args.allow_overlap:
        records = detector.get_class_records()
        check_not_enrolled({name: record.collect_image_digests() for name, record in records.items()}, test)
    classes = detector.get_snapshot().classes
    result = evaluate_model(detector.predictor, classes, test, args.output)
    if unscored := [name for name in detector.class_names if name not in result.by_class]:
        logger.warning("Not scored, as %s has no box of them: %s", test.name, ", ".join(unscored))
    if unknown := sorted(test.get_annotated_classes() - set(detector.class_names)):
        logger.warning("Not scored, as they are not enrolled: %s", ", ".join(unknown))

    overall = {metric: None if math.isnan(value) else round(value, 2) for metric, value in result.mean().items()}
    by_class = {name: round(class_metrics["AP"], 2) for name, class_metrics in result.by_class.items()}
    keypoint_classes = [name for name in get_keypoint_names(test) if name in detector.point_names]
    keypoint_results = {
        name: evaluate_keypoints(detector.predictor, classes[name], test, name) for name in keypoint_classes
    }
    metrics = overall | {"AP_by_class": by_class} | ({"landmarks": keypoint_results} if keypoint_results else {})
    common.write_json(args.output / "metrics.json", metrics)
    common.print_table([(name, _format_metric(value)) for name, value in by_class.items()], ["class", "AP"])
    print()
    common.print_table([("all", *map(_format_metric, overall.values()))], ["", *overall])
    if keypoint_results:
        columns = ["PCK", *OKS_METRICS]
        rows = [
            (name, boxes, *(_format_metric(keypoint_metrics.get(metric)) for metric in columns))
            for name, by_boxes in keypoint_results.items()
            for boxes, keypoint_metrics in by_boxes.items()
        ]
        print()
        common.print_table(rows, ["landmarks of", "boxes", *columns])
    print(f"Saved to {args.output}")


def _enroll_support(args: argparse.Namespace, test: Dataset) -> Detector:
    support = common.read_split(args.support, args.image_root, "train").sample(args.shots, args.seed)
    if not args.allow_overlap:
        check_disjoint(support, test)
    detector = Detector.load(args.model, base_classes=args.base_classes, device=args.device)
    detector.enroll_dataset(support, source=args.source)
    return detector


def _format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
