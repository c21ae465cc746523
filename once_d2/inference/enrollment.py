"""Computing classes from labeled images. No function here changes a model or its arguments' classes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from once_d2 import limits
from once_d2.codes import ClassRecord, ClassStatistics, CodeSource
from once_d2.codes.class_store import Classes
from once_d2.codes.exemplars import LABELS, Exemplars, Kind
from once_d2.codes.keypoints import KeypointStatistics, KeypointViews
from once_d2.codes.records import check_name
from once_d2.codes.sizes import sum_sizes
from once_d2.data import Dataset
from once_d2.data.examples import LabeledImage, compute_image_digest
from once_d2.data.keypoints import KeypointAnnotation, get_flip_indices, read_keypoint_annotations
from once_d2.errors import LabelError
from once_d2.modeling import ONCE
from once_d2.structures.tiles import make_instance_tile
from once_d2.utils.progress import show_progress

from .example_views import ExampleView, describe_examples, describe_unlabeled, make_views, make_whole_view
from .keypoints import extract_instance_cells
from .predictor import Predictor

Records = dict[str, ClassRecord]

_HARD_NEGATIVE_SCORE_RATIO = (
    0.8  # Of the default threshold: the minimum score of a hard negative in a background image.
)
_HARD_NEGATIVES_PER_IMAGE = 10
_MAX_IMAGE_DIGESTS = 1000


@torch.no_grad()
def enroll(
    predictor: Predictor,
    classes: Classes,
    names: Sequence[str],
    images: Iterable[LabeledImage],
    source: str | None = None,
    *,
    keypoint_annotations: Iterable[KeypointAnnotation] = (),
    negatives: Iterable[LabeledImage] = (),
    background: Iterable[LabeledImage] = (),
    unlabeled: Iterable[LabeledImage] = (),
) -> Classes:
    """Return `classes` with the classes `names` added, or extended if they are among them.

    Args:
        images: the positive examples. All boxes are x0, y0, x1, y1 in their image's pixels.
        source: the code source of new classes; by default the model's.
        keypoint_annotations: instances of these classes with their keypoints.
        negatives: boxes that are not of the class.
        background: images without these classes, from which hard negatives are mined.
        unlabeled: images of their domain, which may contain them.
    """
    before = {name: classes[name].record for name in names if name in classes}
    for name in names:
        check_name(name)
        known = before.get(name)
        if known and source not in (None, known.source):
            raise LabelError(f"{name!r} was enrolled with the source {known.source!r}, not {source!r}.")

    limits.check_limit("The number of classes", len(classes) + len(names) - len(before), limits.CLASSES)
    records = dict(before)
    for labeled in images:
        _add_boxes(predictor, labeled, records, "positive", source)
    if len(records) == len(names):
        for instance in keypoint_annotations:
            _add_keypoints(predictor.model, instance, records)
        for labeled in negatives:
            _add_boxes(predictor, labeled, records, "negative")
        for image in background:
            false_positives = image._replace(boxes=_mine_hard_negatives(predictor, image.pixels, records))
            _add_boxes(predictor, false_positives, records, "negative")
            _add_unlabeled(predictor, image, records)
        for image in unlabeled:
            _add_unlabeled(predictor, image, records)
    if unchanged := [name for name in names if records.get(name) is before.get(name)]:
        raise LabelError(f"{unchanged[0]!r} needs at least one example.")
    return {**classes, **predictor.model.solver.solve_classes({name: records[name] for name in names})}


@torch.no_grad()
def make_records(predictor: Predictor, images: Iterable[LabeledImage]) -> Records:
    """The records that these images alone would give, with the model's own source."""
    records: Records = {}
    for image in images:
        _add_boxes(predictor, image, records, "positive")
    return records


def merge_records(predictor: Predictor, earlier: ClassRecord, later: ClassRecord) -> ClassRecord:
    """Of one class, with one source. The keypoints and the label id are those of `earlier`."""
    model = predictor.model
    first, second = (model.solver.move_to_device(record.statistics) for record in (earlier, later))
    stored = [record.exemplars for record in (earlier, later) if record.exemplars]
    merged = replace(
        earlier,
        examples=earlier.examples + later.examples,
        statistics=_merge_statistics(model.solver.get_source(earlier.source), first, second),
        box_statistics=_add_optional(earlier.box_statistics, later.box_statistics),
        size_sums=_add_optional(earlier.size_sums, later.size_sums),
        exemplars=Exemplars.cat(stored) if stored else None,
        image_digests=_merge_digests(earlier.image_digests, later.image_digests),
    )
    return _summarize_oldest(predictor, merged)


def read_labeled_images(dataset: Dataset) -> Iterator[LabeledImage]:
    """Yield each image of `dataset` with its boxes by class name. Every image must have a box."""
    for record, (pixels, boxes) in zip(dataset.records, dataset.load_examples(), strict=True):
        yield LabeledImage(pixels, boxes, record.get("file_name"))


def enroll_dataset(
    predictor: Predictor,
    classes: Classes,
    dataset: Dataset,
    source: str | None = None,
    **image_sets: Iterable[LabeledImage],
) -> Classes:
    """`enroll` for every class of `dataset` that has boxes, reading each image once. `image_sets` are passed on."""
    dataset = dataset.filter_annotated()
    if not dataset.class_names:
        raise LabelError(f"{dataset.name} has no box to enroll.")
    max_count = max(Counter(a["category_id"] for record in dataset.records for a in record["annotations"]).values())
    limits.check_limit(f"{dataset.name}: the number of examples of one class", max_count, limits.EXAMPLES_PER_CLASS)
    images = show_progress(read_labeled_images(dataset), "Enrolling", "image", len(dataset.records))
    keypoint_annotations = read_keypoint_annotations(dataset)
    enrolled = dict(
        enroll(
            predictor,
            classes,
            dataset.class_names,
            images,
            source,
            keypoint_annotations=keypoint_annotations,
            negatives=(),
            **image_sets,
        )
    )
    for name in dataset.class_names:
        if (record := enrolled[name].record).label_id is None:
            label_id = dataset.categories.get(name, {}).get("id")
            enrolled[name] = replace(enrolled[name], record=replace(record, label_id=label_id))
    return enrolled


def reenroll_classes(predictor: Predictor, classes: Classes, support: Dataset, source: str | None = None) -> Classes:
    """`enroll_dataset` for experiments: a novel class has only its support, even if one of `classes` has its name."""
    novel = support.get_annotated_classes()
    return enroll_dataset(
        predictor, {name: each for name, each in classes.items() if name not in novel}, support, source
    )


def _stores_examples(model: ONCE, record: ClassRecord) -> bool:
    """A class that has stored examples keeps storing them under any head on the same backbone outputs."""
    if record.exemplars and record.exemplars.levels != tuple(model.backbone.output_shape()):
        raise LabelError(
            f"The class's examples are from the features {record.exemplars.levels}, which this model lacks."
        )
    return bool(record.exemplars) or (
        model.head.uses_exemplars and model.solver.get_source(record.source).accepts_exemplars
    )


def _add_boxes(
    predictor: Predictor, image: LabeledImage, records: Records, kind: Kind, source: str | None = None
) -> None:
    """`source` is for the classes that `records` does not have yet."""
    model = predictor.model
    described: dict[str, dict[int, Exemplars]] = defaultdict(dict)
    for view in make_views(predictor, image):
        for name in view.boxes:
            record = records.setdefault(name, ClassRecord(source or model.solver.default_source, 0, {}))
            if _stores_examples(model, record):
                described[name] |= (
                    describe_examples(view, image, name, kind, predictor.max_stored_examples) if view.tile else {}
                )
            elif kind == "positive":
                records[name] = merge_records(
                    predictor, record, _make_positive_record(model, view, image, name, record.source)
                )
            else:
                statistics = model.solver.move_to_device(record.statistics)
                statistics = model.solver.get_source(record.source).observe_negatives(
                    view.make_support_sample(name), statistics
                )
                records[name] = replace(record, statistics=statistics)
    for name, by_index in described.items():
        exemplars = Exemplars.cat([by_index[index] for index in sorted(by_index)])
        added = ClassRecord(records[name].source, len(by_index) * (kind == "positive"), {}, exemplars=exemplars)
        records[name] = merge_records(predictor, records[name], added)


def _make_positive_record(model: ONCE, view: ExampleView, image: LabeledImage, name: str, source: str) -> ClassRecord:
    feature_stats, side = model.code_space, math.sqrt(math.prod(image.size))
    statistics = model.solver.get_source(source).observe(view.make_support_sample(name), feature_stats)
    if not view.tile:
        return ClassRecord(source, 0, statistics)
    boxes, box_statistics = torch.tensor(image.boxes[name][view.indices[name]]), None
    if model.solver.calibrates_boxes and model.head.compute_box_statistics:
        # With this image's own code, so that the statistics do not depend on the examples' order.
        code = model.solver.solve_code(source, statistics)
        box_statistics = model.head.compute_box_statistics(
            view.features, feature_stats, code, view.boxes[name], view.tile, side
        )
    size_sums, digests = sum_sizes(boxes, torch.full((len(boxes),), side)), (compute_image_digest(image.pixels),)
    return ClassRecord(source, len(boxes), statistics, box_statistics, size_sums=size_sums, image_digests=digests)


def _merge_statistics(source: CodeSource, earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
    return source.merge(earlier, later) if earlier and later else earlier | later


def _merge_digests(earlier: Sequence[str], later: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*earlier, *later]))[-_MAX_IMAGE_DIGESTS:]


def _add_optional(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _summarize_oldest(predictor: Predictor, record: ClassRecord) -> ClassRecord:
    """Move the oldest examples of each kind past `max_stored_examples` into the record's statistics."""
    model = predictor.model
    for kind in LABELS:
        if record.exemplars is None:
            break
        oldest = record.exemplars.find_indices(kind)[: -predictor.max_stored_examples or None]
        if removed := record.exemplars.select(oldest):
            remaining = sorted(set(range(len(record.stored_examples))) - set(oldest))
            record = replace(
                record,
                statistics=removed.add_to_statistics(
                    model.solver.move_to_device(record.statistics), model.code_space, with_negatives=True
                ),
                size_sums=_add_optional(record.size_sums, removed.sum_sizes()),
                exemplars=record.exemplars.select(remaining),
                image_digests=_merge_digests(
                    record.image_digests, [each.digest for each in removed.examples if each.box]
                ),
            )
    return record


def _add_keypoints(model: ONCE, instance: KeypointAnnotation, records: Records) -> None:
    record, names = records[instance.class_name], instance.keypoint_names
    if record.point_names not in ((), names):
        raise LabelError(f"{instance.class_name!r} has the points {list(record.point_names)}, not {list(names)}.")
    tile = make_instance_tile(instance.box.tolist(), model.backbone.size_divisibility)
    pixels, box = tile.crop(Image.fromarray(instance.image)), torch.tensor(instance.box).float()
    annotated = torch.tensor(instance.keypoints).float()
    views = [(pixels, annotated[:, :2] - (box[:2] + box[2:]) / 2, annotated[:, 2] > 0)]
    if order := get_flip_indices(names):
        views.append((pixels.flip(2), views[0][1][order] * torch.tensor([-1, 1]), views[0][2][order]))
    images, offsets, labeled = map(torch.stack, zip(*views, strict=True))
    cells = extract_instance_cells(model, *images).cpu()
    _, step = tile.get_grid_geometry(cells.shape[1], cells.shape[2], offsets)
    points = offsets / step + torch.tensor([cells.shape[2], cells.shape[1]]) / 2
    keypoint_views = KeypointViews(images, cells, points, offsets / (box[2:] - box[:2]), labeled)
    keypoints = (record.keypoints or KeypointStatistics(names, {})).add_instance(
        keypoint_views, model.solver.get_keypoint_source(record.source)
    )
    records[instance.class_name] = replace(record, keypoints=keypoints)


def _add_unlabeled(predictor: Predictor, image: LabeledImage, records: Records) -> None:
    model = predictor.model
    view, feature_stats = make_whole_view(predictor, image.pixels), model.code_space
    for name, record in records.items():
        if _stores_examples(model, record):
            added = ClassRecord(record.source, 0, {}, exemplars=describe_unlabeled(view, image))
            records[name] = merge_records(predictor, record, added)
        else:
            cells, statistics = (
                feature_stats.get_cells(view.features)[0],
                model.solver.move_to_device(record.statistics),
            )
            records[name] = replace(
                record,
                statistics=model.solver.get_source(record.source).observe_unlabeled(cells, statistics, feature_stats),
            )


def _mine_hard_negatives(predictor: Predictor, image: np.ndarray, records: Records) -> dict[str, np.ndarray]:
    classes = predictor.model.solver.solve_classes(records)
    detections = predictor.detect(image, classes, _HARD_NEGATIVE_SCORE_RATIO * predictor.default_threshold)
    boxes, labels, names = detections.pred_boxes.tensor.numpy(), detections.pred_classes.numpy(), list(records)
    return {names[label]: boxes[labels == label][:_HARD_NEGATIVES_PER_IMAGE] for label in np.unique(labels)}
