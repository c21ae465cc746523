"""Results in a notebook: class names, drawing, conversions, tensors as images, and progress."""

import io
import pickle
import sys

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import nms

from once_d2.data.media.images import load_pil_image
from once_d2.errors import ImageError
from once_d2.results.objects import merge_labels
from once_d2.utils.progress import show_progress

from .color_detector import create_result
from .scenes import make_examples, make_scene

ROWS = [([10, 10, 30, 40], 2, 0.75), ([50, 10, 70, 40], 0, 0.5), ([90, 10, 110, 40], 2, 0.25)]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


def test_result_indexing_moving_and_pickling_keep_class_names():
    result = create_result(ROWS)
    copy = pickle.loads(pickle.dumps(result[result.scores > 0.3].to("cpu")))
    assert isinstance(copy, Instances)
    assert copy.pred_class_names == ["blue", "red"]
    assert copy.count_by_class() == {"red": 1, "green": 0, "blue": 1}


def test_to_dataframe_untracked_detection_has_a_missing_id():
    result = create_result(ROWS)
    result.track_ids = torch.tensor([4, -1, 7])
    table = result.to_dataframe()
    assert table.iloc[0].tolist() == ["blue", 0.75, 10, 10, 30, 40, 4]
    assert table.track_id.isna().tolist() == [False, True, False]


def test_to_supervision_has_boxes_scores_and_names():
    detections = create_result(ROWS).to_supervision()
    assert list(zip(detections.xyxy.tolist(), detections.class_id, detections.confidence, strict=True)) == ROWS
    assert detections.data["class_name"].tolist() == ["blue", "red", "blue"]


def test_result_without_detections_converts_and_draws():
    result = create_result([])
    assert result.count_by_class() == {"red": 0, "green": 0, "blue": 0}
    assert len(result.to_dataframe()) == len(result.to_supervision()) == 0
    assert result.draw(Image.new("RGB", (200, 100))).getbbox() is None


def test_draw_given_image_is_not_modified():
    image = Image.new("RGB", (1000, 500))
    assert create_result(ROWS).draw(image).getbbox() is not None
    assert image.getbbox() is None


@pytest.mark.parametrize(("image", "message"), [(None, "holds no image"), (PIXELS, "is 8x6, but .* 200x100")])
def test_draw_missing_or_mismatched_image_raises(image, message):
    with pytest.raises(ValueError, match=message):
        create_result(ROWS).draw(image)


@pytest.mark.slow
def test_detect_result_draws_its_own_image_and_keeps_names_after_a_rename(detector, tmp_path):
    detector.enroll(
        "ball", [(torch.from_numpy(image).permute(2, 0, 1), boxes) for image, boxes in make_examples("ball")]
    )
    image = make_scene(5)[0]
    Image.fromarray(image).save(tmp_path / "a.png")
    from_file, from_tensor = detector.detect(tmp_path / "a.png"), detector.detect_objects(torch.from_numpy(image))
    detector.rename("ball", "disc")
    assert from_file.count_by_class() == from_tensor.count_by_class() == {"ball": 2}
    assert from_file.draw() == from_file.draw(image)
    displayed = np.asarray(Image.open(io.BytesIO(from_tensor._repr_jpeg_())), int)
    assert np.abs(displayed - from_tensor.draw(image)).mean() < 4


@pytest.mark.parametrize(
    "tensor",
    [TENSOR, TENSOR[None], TENSOR.permute(1, 2, 0), (TENSOR / 255).requires_grad_(), TENSOR.bfloat16()],
    ids=["channels_first", "batch_of_one", "channels_last", "float_with_gradient", "bfloat16"],
)
def test_load_pil_image_tensor_equals_the_array(tensor):
    assert np.array_equal(load_pil_image(tensor), PIXELS)


@pytest.mark.parametrize("tensor", [TENSOR / 64 - 2, TENSOR.expand(2, -1, -1, -1)], ids=["normalized", "batch"])
def test_load_pil_image_unusable_tensor_raises_image_error(tensor):
    with pytest.raises(ImageError, match="expected"):
        load_pil_image(tensor)


@pytest.mark.parametrize("is_notebook", [False, True])
def test_show_progress_redirected_stream_has_a_bar_only_in_a_notebook(is_notebook, monkeypatch, capsys):
    monkeypatch.setattr("once_d2.utils.progress._DELAY_SECONDS", 0)
    if is_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert list(show_progress(range(3), "Detecting", "image")) == [0, 1, 2]
    assert ("Detecting" in capsys.readouterr().err) == is_notebook


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(0, 2000))
def test_merge_labels_many_boxes_of_mixed_sizes_equals_plain_nms(seed, count):
    generator = torch.Generator().manual_seed(seed)
    corners, sizes = (torch.rand(count, 2, generator=generator) for _ in range(2))
    boxes = torch.cat([100 * corners, 100 * corners + 2 + 80 * sizes**2], 1)
    scores = torch.randperm(count, generator=generator) / max(count, 1)
    detections = Instances((200, 200), pred_boxes=Boxes(boxes), scores=scores, pred_classes=torch.arange(count) % 3)
    assert merge_labels(detections, 3).pred_boxes.tensor.equal(boxes[nms(boxes, scores, 0.6)])
