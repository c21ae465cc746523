"""The Python API, beside the baseline."""

from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from once_d2 import model_zoo
from once_d2.data.dataset import get_boxes_and_classes
from once_d2.detector import Detector

from .owl_vit import OwlVit
from .timing import Rows, Workload, time_call, time_interleaved

_TIMED_CLASS_COUNT = 3
_MATRIX_SIDE = 2048
_BASELINE = "OWL-ViT fp32"


def benchmark_library(workload: Workload) -> Rows:
    """Seconds to enroll a class and to search an image. Utilization is relative to a large matrix product."""
    detectors: dict[str, Any] = {model: workload.create_detector(model) for model in workload.models}
    baselines = (
        {_BASELINE: OwlVit(torch.float32), "OWL-ViT bf16": OwlVit(torch.bfloat16)} if workload.with_baseline else {}
    )
    names = workload.support.class_names
    for baseline in baselines.values():
        for name in names:
            baseline.enroll(name, _get_examples(workload, name)[:1])
    detectors |= baselines

    def reenroll_class(detector: Any, name: str) -> None:
        if isinstance(detector, Detector):
            detector.remove(name)
        detector.enroll(name, _get_examples(workload, name))

    enroll_seconds = time_interleaved(
        {key: partial(reenroll_class, each) for key, each in detectors.items()}, names[:_TIMED_CLASS_COUNT]
    )
    functions = {(key, 0.0): partial(each.detect, threshold=0.0) for key, each in detectors.items()}
    detect_seconds = time_interleaved(
        functions | {(key, None): detectors[key].detect for key in workload.models}, workload.images
    )
    rows = []
    for key, detector in detectors.items():
        row = {"model": key, "enroll": enroll_seconds[key], "detect, threshold 0": detect_seconds[key, 0.0]}
        if baselines:
            row["times the baseline"] = detect_seconds[_BASELINE, 0.0] / detect_seconds[key, 0.0]
        if key in workload.models:
            row["default threshold"] = detect_seconds[key, None]
            row["detect_each"] = time_call(list, detector.detect_each(workload.images)) / len(workload.images)
            row["FLOP/s utilization"] = (
                _count_flops(workload, key) / detect_seconds[key, None] / _measure_matmul_flops(detector)
            )
        rows.append(row)
    return rows


def _get_examples(workload: Workload, name: str) -> list[tuple[str, Any]]:
    return [
        (r["file_name"], get_boxes_and_classes(r)[0].tolist())
        for r in workload.support.select_classes([name]).filter_annotated().records
    ]


def _count_flops(workload: Workload, model: str) -> float:
    """Return the mean operation count of one detection's products and convolutions, on up to 8 images."""
    cfg = model_zoo.get_trained_config(model)
    cfg.MODEL.ONCE.RUNTIME = "pytorch"
    detector, counts = Detector(cfg), []
    detector.load_classes(workload.get_class_file(model))
    for image in workload.images[:8]:
        with (
            FlopCounterMode(display=False) as counter,
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            detector.detect(image)
        counts.append(counter.get_total_flops())
    return fmean(counts)


def _measure_matmul_flops(detector: Detector) -> float:
    matrix = torch.ones(_MATRIX_SIDE, _MATRIX_SIDE, dtype=detector.model.backbone.dtype, device=detector.model.device)
    return 2 * _MATRIX_SIDE**3 / min(time_call(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(10))
