"""The command line, the server and training, each in its own process."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from PIL import Image

from once_d2 import model_zoo
from once_d2.codes.class_file import read_class_file
from once_d2.data.dataset import get_boxes_and_classes
from once_d2.data.labels.writing import write_labels
from once_d2.data.media.video import open_video_writer
from once_d2.detector import Detector

from .timing import Rows, Workload, measure_command, time_interleaved

ONCE = Path(sys.executable).with_name("once")

_CLIENT_COUNT, _LOAD_TEST_SECONDS = 8, 60
_TRAINING_STEPS = 20


def benchmark_commands(workload: Workload) -> Rows:
    """Whole commands, start-up included."""
    video, count = workload.temporary_directory / "video.mp4", len(workload.images)
    with open_video_writer(video, 25) as write:
        for image in workload.images:
            write(np.asarray(Image.open(image).convert("RGB").resize((640, 480))))
    write_labels(workload.test, workload.temporary_directory / "test", "coco", "/")
    test = [workload.temporary_directory / "test/labels.json", "--image-root", "/"]
    rows = [{"model": "", "command": "--help"} | measure_command(ONCE, "--help")]
    for model in workload.models:
        options = ["--classes", workload.get_class_file(model), "--output", workload.temporary_directory / "output"]
        commands = {
            "detect, 1 image": ["detect", workload.images[0], *options],
            f"detect, {count} images": ["detect", *workload.images, *options],
            f"detect, {count} frames of 640×480": ["detect", video, *options],
            f"evaluate, {count} images": ["evaluate", *test, *options],
            f"enroll, {len(workload.support.records)} images": [
                "enroll",
                workload.support_file,
                "--classes",
                f"{options[1]}.new",
            ],
        }
        rows += [
            {"model": model, "command": key} | measure_command(ONCE, *arguments, "--model", model)
            for key, arguments in commands.items()
        ]
    return rows


def benchmark_server(workload: Workload) -> Rows:
    """Seconds for an image that is sent to `once serve`; then several clients enroll and detect for a minute."""
    model, classes, directory = (
        workload.models[0],
        workload.temporary_directory / "served.classes",
        Path(workload.images[0]).parent,
    )
    detector, opener = Detector.load(model), build_opener(ProxyHandler({}))
    detector.load_classes(workload.get_class_file(model))
    detector.save_classes(classes)
    record = next(r for r in workload.test.filter_annotated().records if Path(r["file_name"]).parent == directory)
    example = {"image": Path(record["file_name"]).name, "boxes": get_boxes_and_classes(record)[0][:1].tolist()}

    def post_request(route: str, body: bytes) -> None:
        opener.open(Request(f"{address}api/{route}", body, {"Content-Type": "application/json"})).read()

    def run_client(index: int) -> list[str]:
        names: list[str] = []
        while time.monotonic() < deadline:
            names.append(f"client {index}, class {len(names)}")
            post_request("examples", json.dumps(example | {"name": names[-1]}).encode())
            post_request("detections", Path(workload.images[len(names) % len(workload.images)]).read_bytes())
        return names

    command: list[str | Path] = [ONCE, "serve", directory, "--classes", classes, "--model", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.findall(r"http\S+", process.stdout.readline() if process.stdout else "")[0]
            functions: dict[str, Callable[[str], object]] = {
                "API": detector.detect,
                "HTTP": lambda image: post_request("detections", Path(image).read_bytes()),
            }
            times = time_interleaved(functions, workload.images)
            deadline = time.monotonic() + _LOAD_TEST_SECONDS
            added = [
                name
                for names in ThreadPoolExecutor(_CLIENT_COUNT).map(run_client, range(_CLIENT_COUNT))
                for name in names
            ]
        finally:
            process.kill()
    lost = set(added) - set(read_class_file(classes)[0])
    return [times | {"ratio": times["HTTP"] / times["API"], "classes added": len(added), "lost": len(lost)}]


def benchmark_training(workload: Workload) -> Rows:
    """A step of each zoo model's config through tools/train_net.py, on the support set."""
    rows = []
    for model in filter(model_zoo.list_models().__contains__, workload.models):
        directory, cfg = workload.temporary_directory / f"{model}.run", model_zoo.get_config(model)
        settings = ["OUTPUT_DIR", directory, "SOLVER.MAX_ITER", _TRAINING_STEPS]
        if cfg.MODEL.WEIGHTS or cfg.MODEL.ONCE.EXEMPLAR_HEAD.INITIAL_WEIGHTS:
            settings += ["MODEL.WEIGHTS", model_zoo.get_checkpoint_url(model)]
        script = [sys.executable, Path(sys.argv[0]).with_name("train_net.py"), "--train-labels", workload.support_file]
        measured = measure_command(*script, "--config-file", model_zoo.get_config_file(model), *settings)
        step = json.loads((directory / "metrics.json").read_text().splitlines()[-1])["time"]
        rows.append({"model": model, "batch": cfg.SOLVER.IMS_PER_BATCH, "step": step, "peak MB": measured["peak MB"]})
    return rows
