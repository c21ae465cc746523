#!/usr/bin/env python
"""Measure the labeling page's speed and a simulated user's actions. docs/labeling.md has the method."""

import argparse
import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub.constants import HF_HOME
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

from once_d2 import Detector, configure_process, model_zoo
from once_d2.data import read_labels
from once_d2.data.dataset import get_boxes_and_classes
from once_d2.web.detector_service import DetectorService
from once_d2.web.image_store import ImageStore
from once_d2.web.labeling.operations import AddBox, Operation, SetReviewed
from once_d2.web.labeling.session import LabelingSession
from once_d2.web.labeling.store import AnnotationStore, Row

CORRECT_IOU = 0.5
MOVABLE_IOU = 0.1  # Below this, the user rejects a detection and draws the box.
INITIAL_BOX_COUNT = 3  # Drawn of a new class before looking at the detections.
CACHE_BYTES = 4 * 10**9
COIN_BOXES = [(305, 15, 365, 72), (131, 28, 180, 75), (19, 105, 69, 147)]


def correct_proposals(image: str, proposals: Sequence[Row], targets: Sequence[Row]) -> tuple[list[Operation], Counter]:
    """Return the operations that turn `proposals` into `targets` (each a "box" and a "class_name"), and their cost."""
    ious = box_iou(*(torch.tensor([each["box"] for each in rows]).view(-1, 4) for rows in (proposals, targets)))
    is_same = torch.tensor([[p["class_name"] == t["class_name"] for t in targets] for p in proposals]).view_as(ious) > 0
    is_correct = is_same & (ious >= CORRECT_IOU)
    savings = 2 * is_correct + (~is_correct & ((ious >= CORRECT_IOU) | (is_same & (ious >= MOVABLE_IOU))))
    matches = {i: j for i, j in zip(*linear_sum_assignment(savings, maximize=True), strict=True) if savings[i, j]}
    operations: list[Operation] = []
    actions: Counter = Counter()
    changes: Row
    for index, proposal in enumerate(proposals):
        if index not in matches:
            changes, action = {"status": "rejected"}, "reject"
        elif is_correct[index, matches[index]]:
            changes, action = {"status": "accepted"}, "accept"
        elif is_same[index, matches[index]]:
            changes, action = {"box": targets[matches[index]]["box"]}, "move"
        else:
            changes, action = {"class_name": targets[matches[index]]["class_name"], "keypoints": None}, "relabel"
        operations.append(AddBox.model_validate(proposal | changes))
        actions[action] += 1
    missing = [target for index, target in enumerate(targets) if index not in matches.values()]
    operations += [AddBox(image=image, **target) for target in missing]
    actions["draw"] = len(missing)
    actions["finish"] = 1
    # Either reject the wrong ones and accept the rest with one key, or the reverse.
    del actions["accept" if actions["reject"] <= actions["accept"] else "reject"]
    return operations, actions


def simulate_user(detector: Detector, label_file: Path) -> tuple[int, Counter]:
    """Label every image of `label_file` in order. Returns the number of true boxes, and the actions by type."""
    dataset, actions, box_count = read_labels(label_file), Counter[str](), 0
    with TemporaryDirectory() as temporary:
        root, images = Path(temporary), ImageStore(label_file.parent)
        service, store = DetectorService(detector, root / "classes"), AnnotationStore(root / "annotations")
        session, known_classes = LabelingSession(service, images, store, root, CACHE_BYTES), set[str]()
        with closing(session.search):
            for record in dataset.records:
                image = Path(record["file_name"]).resolve().relative_to(images.directory).as_posix()
                targets, initial, drawn_counts = [], [], Counter[str]()
                for box, label in zip(*get_boxes_and_classes(record), strict=True):
                    target = {"box": box.tolist(), "class_name": (name := dataset.class_names[label])}
                    # Ids break ties in the selection of examples, so random ones would make the result vary.
                    target["id"] = hashlib.sha256(repr((image, target)).encode()).hexdigest()
                    if name not in known_classes and drawn_counts[name] < INITIAL_BOX_COUNT:
                        drawn_counts[name] += 1
                        initial.append(AddBox(image=image, **target))
                    else:
                        targets.append(target)
                known_classes.update(drawn_counts)
                session.apply_edit(initial, "Draw")
                session.search.update_classes()
                session.search.search_image(image)
                state = session.get_state(image)
                thresholds = {each["name"]: each["automatic_threshold"] for each in state["classes"]}
                visible = [p for p in state["image"]["proposals"] if p["score"] >= thresholds[p["class_name"]]]
                operations, image_actions = correct_proposals(image, visible, targets)
                session.apply_edit([*operations, SetReviewed(image=image)], "Review")
                actions += image_actions + Counter(draw=len(initial))
                box_count += len(initial) + len(targets)
    return box_count, actions


def run_action_benchmark(args: argparse.Namespace) -> None:
    detector, ratios = Detector.load(args.model), []
    for label_file in args.labels:
        box_count, actions = simulate_user(detector, label_file)
        ratios.append(box_count / actions.total())
        print(f"{label_file}: {box_count} boxes, {actions.total()} actions, ratio {ratios[-1]:.2f}, {dict(actions)}")
    print(f"Mean ratio: {statistics.mean(ratios):.2f}")


@contextmanager
def start_server(root: Path, model: str) -> Iterator[tuple[str, int]]:
    """Serve root/photos with an empty cache, and yield the address and the process id."""
    environment = os.environ | {"XDG_CACHE_HOME": str(root), "HF_HOME": HF_HOME}
    command = [str(Path(sys.executable).with_name("once")), "serve", "photos", "--port", "0", "--model", model]
    with subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[1], process.pid
        finally:
            process.kill()


def add_cpu_time(measure: Callable[[], float], process_id: int) -> tuple[float, float]:
    """Return the result of `measure`, and the CPU seconds that the process used meanwhile. Linux only."""

    def read_cpu_time() -> float:
        fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    start = read_cpu_time()
    return measure(), read_cpu_time() - start


def measure_page_load(page: Page, address: str) -> float:
    """Seconds from navigation until the list, the current image and its boxes are shown."""
    page.goto("about:blank")
    start = time.perf_counter()
    page.goto(f"{address}#0000.jpg", wait_until="commit")
    page.wait_for_selector("#finish:enabled")
    page.wait_for_selector("#annotations li")
    return time.perf_counter() - start


def measure_edit(page: Page, key: str) -> float:
    """Seconds from a key that edits the selected box until the detections of the changed class are shown."""
    return page.evaluate(
        """key => new Promise(resolve => {
            const [badge, start] = [document.getElementById("image-status"), performance.now()];
            document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
            if (badge.dataset.status !== "pending") throw new Error("The key made no edit.");
            const check = () => badge.dataset.status !== "pending" && resolve((performance.now() - start) / 1000);
            new MutationObserver(check).observe(badge, { attributes: true });
        })""",
        key,
    )


def run_speed_benchmark(args: argparse.Namespace) -> None:
    with TemporaryDirectory() as temporary, sync_playwright() as playwright:
        (directory := Path(temporary, "photos")).mkdir()
        photo = Image.open(str(files("once_d2_cli.commands") / "coins.png")).convert("RGB")
        scale = args.width / photo.width
        photo = photo.resize((args.width, round(scale * photo.height)))
        for index in range(args.images):  # Each is different, so that none has another's features in the cache.
            photo.rotate(index / args.images * 20).save(directory / f"{index:04}.jpg")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(600_000)
        with start_server(Path(temporary), args.model) as (address, process_id):
            boxes = [
                {"type": "add_box", "image": "0000.jpg", "class_name": "coin", "box": [scale * v for v in box]}
                for box in COIN_BOXES
            ]
            page.request.post(f"{address}api/edits", data={"operations": boxes})
            loads = [add_cpu_time(lambda: measure_page_load(page, address), process_id) for _ in range(args.repeats)]
            page.wait_for_selector("#image-status:not([data-status=pending])")
            page.locator("#annotations .entry").first.click()
            edits = []
            for index in range(args.repeats):
                page.wait_for_timeout(1000 + 137 * index)  # The background search is at an arbitrary point.
                edits.append(add_cpu_time(lambda: measure_edit(page, "ArrowRight"), process_id))
    for name, samples in {"Page load": loads, "Edit to new detections": edits}.items():
        for clock, seconds in zip(("elapsed", "server CPU"), zip(*samples, strict=True), strict=True):
            print(f"{name}, {clock}: median {statistics.median(seconds):.2f} s, maximum {max(seconds):.2f} s")
    print(f"{args.images} images of {photo.width}x{photo.height}, load average {os.getloadavg()[0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=model_zoo.DEFAULT_MODEL)
    commands = parser.add_subparsers(required=True)
    speed = commands.add_parser("speed", help="page load and edit latency, in Chromium")
    speed.add_argument("--images", type=int, default=5000)
    speed.add_argument("--width", type=int, default=1024)
    speed.add_argument("--repeats", type=int, default=10)
    speed.set_defaults(run=run_speed_benchmark)
    actions = commands.add_parser("actions", help="a simulated user's actions, against drawing every box")
    actions.add_argument("labels", nargs="+", type=Path, help="label files, each above its images")
    actions.set_defaults(run=run_action_benchmark)
    args = parser.parse_args()
    configure_process()
    args.run(args)


if __name__ == "__main__":
    main()
