#!/usr/bin/env python
"""Measure counting, labels, tracking, masks and result handling: the tables of docs/counting.md.

Times are CPU seconds, summed over threads.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image
from tabulate import tabulate
from torchvision.ops import box_iou

from once_d2 import DetectionResult, Detector, model_zoo
from once_d2.data import read_labels
from once_d2.data.datasets.counting_scenes import BELT_CLASSES, SHAPES, Belt, generate_pile
from once_d2.data.labels.writing import WRITERS, write_labels
from once_d2.data.media.video import open_video_writer
from once_d2.results.masks import CroppedMasks
from once_d2.results.objects import merge_labels
from once_d2.results.reports import create_dataset, create_report
from once_d2.segmentation import Segmenter
from once_d2.tracking import Tracker

Rows = Iterator[dict[str, Any]]

_SHOTS = 10
_SUPPORT_SEED_OFFSET = 100  # Examples come from other scenes than the measured ones.
_LINE_TOLERANCE = 15  # Pixels. An object that ends this near the line may or may not have crossed it.


def measure_piles(args: argparse.Namespace) -> Rows:
    """Counted objects in generated piles, by true count. Target: a mean relative error under 10%."""
    for shape in SHAPES:
        detector, support = Detector.load(args.model), generate_pile(shape, 50, args.seed + _SUPPORT_SEED_OFFSET)
        detector.enroll(shape, [(support.image, list(support.compute_boxes().values())[:: 50 // _SHOTS])])
        counts, seconds = {}, 0.0
        for count in args.counts:
            image = generate_pile(shape, count, args.seed + count).image
            result, seconds = time_call(detector.detect_objects, image)
            counts[count] = len(result)
        error = np.mean([abs(actual - expected) / expected for expected, actual in counts.items()])
        yield {"shape": shape, **counts, "error": f"{error:.1%}", "seconds, last": seconds}


def measure_tasks(args: argparse.Namespace) -> Rows:
    """Mean relative count error on real images, of each image's total and of each class in it. Target: under 10%."""
    for task in args.tasks:
        detector = Detector.load(args.model)
        detector.enroll_dataset(task / f"support_{_SHOTS}shot_seed{args.seed}.json")
        dataset = read_labels(task / "test.json")
        total_errors, class_errors, seconds = [], [], 0.0
        for record in dataset.records:
            result, image_seconds = time_call(detector.detect_objects, record["file_name"])
            expected = Counter(dataset.class_names[each["category_id"]] for each in record["annotations"])
            actual, seconds = result.count_by_class(), seconds + image_seconds
            total_errors += [(len(result) - expected.total()) / expected.total()] if expected else []
            class_errors += [abs(actual.get(name, 0) - count) / count for name, count in expected.items()]
        yield {
            "task": task.name,
            "error of totals": f"{np.abs(total_errors).mean():.1%}",
            "bias": f"{np.mean(total_errors):+.1%}",
            "error by class": f"{np.mean(class_errors):.1%}",
            "seconds an image": seconds / len(dataset.records),
        }


def measure_labels(args: argparse.Namespace) -> Rows:
    """Labels on completely visible objects of a belt, 10 of each class. Target: one correct label each."""
    detector, belt = create_belt_detector(args), Belt(args.seed)
    for mode, detect in [("separate", detector.detect), ("best", detector.detect_objects)]:
        totals: Counter[str] = Counter()
        for name in BELT_CLASSES:
            for image, boxes in belt.sample_examples(name, 10):
                result = detect(image)
                labels = result[box_iou(torch.tensor(boxes), result.pred_boxes.tensor)[0] > 0.5].pred_class_names
                totals.update({"objects": 1, "labels": len(labels), "one correct label": int(labels == [name])})
        yield {"--labels": mode, **totals}


def measure_tracking(args: argparse.Namespace) -> Rows:
    """Unique counts by class (coin, washer, tile) on generated MP4 belt videos. Target: exact."""
    tracker = Tracker(create_belt_detector(args), line=Belt.line)
    for index in range(args.videos):
        belt, stride = Belt(args.seed + index), 1 + index % 2
        with TemporaryDirectory() as directory:
            with open_video_writer(path := Path(directory, "belt.mp4"), belt.frame_rate) as write_frame:
                for image in belt.render_images():
                    write_frame(np.asarray(image))
            frame_count, seconds = time_call(sum, (1 for _ in tracker.track(path, stride=stride)))
        distances = belt.compute_distances_past_line()
        yield {
            "seed": args.seed + index,
            "stride": stride,
            "true": [belt.object_classes.count(name) for name in BELT_CLASSES],
            "counted": list(tracker.get_counts().values()),
            "true crossings": f"{(distances > _LINE_TOLERANCE).sum()} to {(distances > 0).sum()}",
            "forward, backward": np.sum(list(tracker.get_crossings().values()), 0).tolist(),
            "seconds a frame": seconds / frame_count,
        }


def measure_masks(args: argparse.Namespace) -> Rows:
    """Masks from the true boxes of 30 touching objects in a 4000x3000 image."""
    segmenter, offset = Segmenter(), np.array([2000, 1500])
    for shape in SHAPES:
        for object_size in (28, 100):
            pile = generate_pile(shape, 30, args.seed, object_size)
            image = Image.new("RGB", (4000, 3000), pile.image.getpixel((0, 0)))
            image.paste(pile.image, tuple(offset.tolist()))
            boxes = np.array(list(pile.compute_boxes().values())) + np.tile(offset, 2)
            masks, seconds = time_call(segmenter.segment, image, boxes)
            actual = np.asarray(CroppedMasks(masks.crops, masks.offsets - offset, pile.instance_map.shape))
            expected = pile.instance_map == np.arange(1, len(masks) + 1)[:, None, None]
            yield {
                "shape": shape,
                "pixels": object_size,
                "mean IoU": ((actual & expected).sum((1, 2)) / (actual | expected).sum((1, 2))).mean(),
                "area bias": f"{actual.sum() / expected.sum() - 1:+.0%}",
                "seconds an object": seconds / len(masks),
            }


def measure_results(args: argparse.Namespace) -> Rows:
    """Seconds for each step after detection, for objects with three labels and a mask. Target: linear."""
    timings = {count: time_result_steps(count) for count in (200, 2000, 20_000)}
    for step in timings[200]:
        yield {"step": step} | {f"{count:,} objects": seconds[step] for count, seconds in timings.items()}


def time_result_steps(count: int) -> dict[str, float]:
    column_count = int(np.ceil(count**0.5))
    offsets, side = 28 * np.stack(np.divmod(np.arange(count), column_count), 1), 28 * column_count
    boxes, names = torch.tensor(np.hstack([offsets, offsets + 28])).repeat(3, 1), ["a", "b", "c"]
    fields = {"scores": torch.linspace(1, 0.5, 3 * count), "pred_classes": torch.arange(3).repeat_interleave(count)}
    detections = DetectionResult.from_instances(Instances((side, side), pred_boxes=Boxes(boxes), **fields), names)
    seconds = {}
    result, seconds["merge labels"] = time_call(merge_labels, detections, len(names))
    disc = np.hypot(*np.mgrid[-13.5:14, -13.5:14]) < 14
    masks = result.pred_masks = CroppedMasks([disc] * count, offsets, (side, side))
    result.mask_areas = masks.compute_areas()
    result.pred_rotated_boxes, seconds["rotated boxes"] = time_call(masks.compute_rotated_boxes)
    _, seconds["draw"] = time_call(result.draw, Image.new("RGB", (side, side)))
    result[:1].to_dataframe()  # Imports pandas.
    _, seconds["to_dataframe"] = time_call(result.to_dataframe)
    _, seconds["to_supervision"] = time_call(result.to_supervision)
    report, seconds["report with polygons"] = time_call(create_report, result, names, {})
    dataset = create_dataset([report | {"image": "a.png"}], {name: {} for name in names})
    with TemporaryDirectory() as directory:
        write = partial(write_labels, dataset, image_root=".")
        seconds["slowest label format"] = max(time_call(write, Path(directory, name), name)[1] for name in WRITERS)
    return seconds


def create_belt_detector(args: argparse.Namespace) -> Detector:
    detector = Detector.load(args.model)
    for name in BELT_CLASSES:
        detector.enroll(name, Belt(args.seed + _SUPPORT_SEED_OFFSET).sample_examples(name, _SHOTS))
    return detector


def time_call[Result](function: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    start = time.process_time()
    return function(*arguments), time.process_time() - start


CASES = {
    "piles": measure_piles,
    "tasks": measure_tasks,
    "labels": measure_labels,
    "tracking": measure_tracking,
    "masks": measure_masks,
    "results": measure_results,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_argument = parser.add_argument
    add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="which tables")
    add_argument("--model", default=model_zoo.DEFAULT_MODEL, help="a zoo name or a run's directory")
    add_argument("--tasks", nargs="+", type=Path, default=[], help="with test.json and support_10shot_seedSEED.json")
    add_argument("--counts", nargs="+", type=int, default=[50, 400, 800, 2000], help="objects in each pile")
    add_argument("--videos", type=int, default=4, help="how many belt videos")
    add_argument("--seed", type=int, default=0, help="of the scenes and the examples")
    arguments = parser.parse_args()
    print(f"{arguments.model}, seed {arguments.seed}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    for case in arguments.cases:
        rows = []
        for row in CASES[case](arguments):
            print(row, file=sys.stderr)  # A table takes minutes.
            rows.append(row)
        table = tabulate(rows, "keys", "pipe", floatfmt=".2g")
        print(f"\n## {case}\n\n{CASES[case].__doc__}\n\n{table}", flush=True)
