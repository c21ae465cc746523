"""How time and memory grow with the number of classes and the size of the input."""

import shutil
import sys
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from once_d2.data.dataset import get_boxes_and_classes
from once_d2.data.synthetic import read_synthetic_dataset
from once_d2.detector import Detector

from .commands import ONCE
from .timing import Rows, Workload, measure_command, time_interleaved

_CLASS_COUNTS = (1, 100, 1000)
_GENERATED_DOMAINS = 350  # They have more than 900 classes.


def benchmark_classes(workload: Workload) -> Rows:
    """Seconds at the default threshold. The classes are the support's, the model's own, and then generated ones."""
    model = workload.models[0]
    all_classes = Detector.load(model, base_classes=True)
    base = {f"base {name}": record for name, record in all_classes.get_class_records().items()}
    all_classes.replace_classes({})
    all_classes.load_classes(workload.get_class_file(model))
    all_classes.replace_classes(all_classes.get_class_records() | base)
    generated = read_synthetic_dataset(_GENERATED_DOMAINS).filter_annotated()
    generated = generated.select_classes(generated.class_names[: max(_CLASS_COUNTS) - len(all_classes.class_names)])
    all_classes.enroll_dataset(generated, shots=1)

    detectors = {count: Detector.load(model) for count in _CLASS_COUNTS}
    for count, detector in detectors.items():
        detector.replace_classes(dict(islice(all_classes.get_class_records().items(), count)))
    without_tiles = replace(all_classes.predictor.scale_policy, zoom_below=0.0)
    all_classes.predictor = replace(all_classes.predictor, scale_policy=without_tiles)
    functions = {count: each.detect for count, each in detectors.items()} | {0: all_classes.detect}
    detect_seconds = time_interleaved(functions, workload.images)
    records = workload.support.records[:10]
    examples = [(record["file_name"], get_boxes_and_classes(record)[0][:1]) for record in records]
    enroll_seconds = time_interleaved(
        {count: partial(each.enroll, examples=examples) for count, each in detectors.items()}, "abc"
    )
    return [
        {
            "classes": count,
            "detect": detect_seconds[count],
            "ratio to one class": detect_seconds[count] / detect_seconds[1],
        }
        | {"enroll one more": enroll_seconds[count]}
        for count in _CLASS_COUNTS
    ] + [
        {
            "classes": "maximum, without tiling",
            "detect": detect_seconds[0],
            "ratio to one class": detect_seconds[0] / detect_seconds[1],
        }
    ]


def benchmark_sizes(workload: Workload) -> Rows:
    """Whole commands, start-up included, on a usual input and on ten times as much."""
    options = ["--model", workload.models[0], "--classes"]
    detect = [
        ONCE,
        "detect",
        "--output",
        workload.temporary_directory / "sizes",
        *options,
        workload.get_class_file(workload.models[0]),
    ]
    rows = []
    for scale in (1, 10):
        image_path, size = (
            workload.temporary_directory / "large.jpg",
            np.rint(np.sqrt(scale) * np.array([4000, 3000])).astype(int).tolist(),
        )
        Image.open(workload.images[0]).convert("RGB").resize(size).save(image_path)
        rows.append({"command": f"detect in {12 * scale} megapixels"} | measure_command(*detect, image_path))
    for scale in (1, 10):
        table, records = (
            workload.temporary_directory / "boxes.csv",
            islice(cycle(workload.test.filter_annotated().records), 20 * scale),
        )
        lines = ["filename,class,xmin,ymin,xmax,ymax"]
        for index, record in enumerate(records):
            copy = shutil.copy(
                record["file_name"], workload.temporary_directory / f"{index}{Path(record['file_name']).suffix}"
            )
            lines.append(",".join(map(str, [Path(copy).name, "thing", *get_boxes_and_classes(record)[0][0]])))
        table.write_text("\n".join(lines))
        enroll = [ONCE, "enroll", table, *options, workload.temporary_directory / f"{scale}.classes"]
        rows.append({"command": f"enroll {20 * scale} examples"} | measure_command(*enroll))
    return rows


def benchmark_stream(workload: Workload) -> Rows:
    """`detect_each` in a process of its own, on the test images over and over."""
    program = """
import collections, itertools, sys, once_d2
model, classes, count, *images = sys.argv[1:]
detector = once_d2.Detector.load(model)
detector.load_classes(classes)
collections.deque(detector.detect_each(itertools.islice(itertools.cycle(images), int(count))), 0)
"""
    command = [sys.executable, "-c", program, workload.models[0], workload.get_class_file(workload.models[0])]
    return [
        {"images": count} | measure_command(*command, count, *workload.images) for count in (50, workload.stream_length)
    ]
