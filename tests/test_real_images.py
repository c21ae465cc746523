"""Accuracy floors of the default model on the first test images of two real tasks."""

import pytest

from once_d2.data import read_labels
from once_d2.evaluation import evaluate_model

from .scenes import get_real_task_directory

AP_MARGIN = 2  # Allows for differences between runtimes, and between bf16 and fp32.


@pytest.mark.slow
@pytest.mark.parametrize(("task", "image_count", "measured_ap"), [("bccd", 8, 48.9), ("raccoon", 12, 57.7)])
def test_default_model_with_five_shots_reaches_ap_floor(detector, tmp_path, task, image_count, measured_ap):
    directory = get_real_task_directory(task)
    detector.enroll_dataset(directory / "support_5shot_seed0.json")
    test = read_labels(directory / "test.json")
    test = test.with_records(test.records[:image_count])
    result = evaluate_model(detector.predictor, detector.get_snapshot().classes, test, tmp_path)
    assert result.mean()["AP"] > measured_ap - AP_MARGIN
