"""Cropped masks, their polygons and rotated boxes, the label formats that hold them, and the segmenter."""

import json
import pickle

import numpy as np
import pytest
import supervision as sv
import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy import ndimage

from once_d2.data import read_labels
from once_d2.data.datasets.counting_scenes import generate_pile
from once_d2.data.labels.polygons import compute_corners
from once_d2.data.labels.writing import write_labels
from once_d2.errors import LabelError, ModelError
from once_d2.results.masks import CroppedMasks
from once_d2.results.reports import create_dataset, create_report
from once_d2.segmentation import Segmenter, select_window

from .color_detector import CLASS_NAMES, create_result
from .scenes import make_examples, make_scene

IMAGE_SIZE = (100, 200)


def create_masks(*crops):
    return CroppedMasks(crops, np.array([[30 + 10 * index, 20] for index in range(len(crops))]), IMAGE_SIZE)


def create_masked_result(*crops):
    masks = create_masks(*crops)
    result = create_result([(box, 0, 0.9) for box in masks.to_bitmasks().get_bounding_boxes().tensor.tolist()])
    result.pred_masks, result.mask_areas = masks, masks.compute_areas()
    result.pred_rotated_boxes = masks.compute_rotated_boxes()
    return result


def draw_bar(angle):
    """A 50 x 14 rectangle centered in 60 x 60 pixels, rotated counterclockwise."""
    image = Image.new("L", (480, 480))
    ImageDraw.Draw(image).rectangle([40, 184, 439, 295], 255)
    return np.asarray(image.rotate(angle).reduce(8)) > 127


def draw_ring():
    distances = np.hypot(*np.mgrid[-20:21, -20:21])
    return (distances > 10) & (distances < 20)


def compute_iou(first, second):
    first, second = np.asarray(first, bool), np.asarray(second, bool)
    return (first & second).sum() / (first | second).sum()


def write_result(result, directory, label_format):
    Image.new("RGB", IMAGE_SIZE[::-1]).save(directory / "a.png")
    report = {"image": str(directory / "a.png")} | create_report(result, CLASS_NAMES, {})
    dataset = create_dataset([json.loads(json.dumps(report))], {name: {} for name in CLASS_NAMES})
    write_labels(dataset, directory / "labels", label_format, directory, copy_images=True)
    return directory / "labels"


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter()


@pytest.mark.parametrize("index", [slice(1, None), [2, 0], torch.tensor([True, False, True]), torch.tensor([1])[:0]])
def test_cropped_masks_indexing_matches_a_dense_tensor(index):
    masks = create_masks(draw_bar(0), draw_bar(40), draw_ring())
    assert np.array_equal(masks[index], masks.to_bitmasks().tensor[index])


def test_cropped_masks_in_instances_can_be_concatenated_pickled_and_evaluated():
    result = create_masked_result(draw_bar(0), draw_ring())
    restored = pickle.loads(pickle.dumps(Instances.cat([result[1], result.to("cpu")])))
    areas = [coco_mask.area(each["segmentation"]) for each in instances_to_coco_json(restored, 1)]
    assert areas == [draw_ring().sum(), 700, draw_ring().sum()]


@pytest.mark.parametrize("angle", [-80, -45, 0, 10, 30, 75])
def test_compute_rotated_boxes_bar_gives_its_size_and_counterclockwise_angle(angle):
    (box,) = create_masks(draw_bar(angle)).compute_rotated_boxes().tensor.tolist()
    assert box == pytest.approx([60, 50, 50, 14, angle], abs=1)


@given(st.integers(0, 1000))
def test_compute_polygons_random_mask_with_holes_and_parts_rasterizes_back(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(60, 70)), 3) > 0
    masks = create_masks(mask)
    encoded = coco_mask.merge(coco_mask.frPyObjects(masks.compute_polygons()[0], *IMAGE_SIZE))
    assert compute_iou(coco_mask.decode(encoded), masks[0]) > 0.97


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1)])
def test_compute_polygons_thin_mask_has_at_least_three_vertices(shape):
    ((polygon,),) = create_masks(np.ones(shape, bool)).compute_polygons()
    assert len(polygon) >= 6


def test_write_labels_coco_segmentation_keeps_a_hole(tmp_path):
    result = create_masked_result(draw_ring())
    coco = COCO(write_result(result, tmp_path, "coco") / "labels.json")
    assert compute_iou(coco.annToMask(coco.anns[1]), result.pred_masks[0]) > 0.97
    assert coco.anns[1]["area"] == draw_ring().sum()


def test_write_labels_yolo_seg_joins_parts_into_one_row(tmp_path):
    result = create_masked_result(np.hstack([draw_ring(), np.zeros((41, 9), bool), draw_ring()]))
    directory = write_result(result, tmp_path, "yolo-seg")
    vertices = np.loadtxt(directory / "labels/a.txt")[1:].reshape(-1, 2) * IMAGE_SIZE[::-1]
    (encoded,) = coco_mask.frPyObjects([vertices.ravel().tolist()], *IMAGE_SIZE)
    assert compute_iou(coco_mask.decode(encoded), result.pred_masks[0]) > 0.97
    assert len(read_labels(directory).records[0]["annotations"]) == 1


def test_write_labels_yolo_obb_loads_in_supervision(tmp_path):
    directory = write_result(create_masked_result(draw_bar(30)), tmp_path, "yolo-obb")
    paths = (str(directory / name) for name in ("images", "labels", "data.yaml"))
    (detections,) = sv.DetectionDataset.from_yolo(*paths, is_obb=True).annotations.values()
    assert detections.data["xyxyxyxy"][0] == pytest.approx(compute_corners([60, 50, 50, 14, 30]), abs=1.5)
    assert compute_corners([0, 0, 2, 0, 90])[1] == pytest.approx([0, -1])


def test_to_supervision_masks_are_equal():
    result = create_masked_result(draw_ring(), draw_bar(20))
    assert np.array_equal(result.to_supervision().mask, result.pred_masks)


def test_to_dataframe_masks_add_area_and_rotated_box():
    row = create_masked_result(draw_bar(0)).to_dataframe().iloc[0]
    assert row[["area", "center_x", "center_y", "length", "breadth", "angle"]].tolist() == [700, 60, 50, 50, 14, 0]


def test_draw_mask_is_tinted_except_in_its_hole():
    image = create_masked_result(draw_ring()).draw(Image.new("RGB", IMAGE_SIZE[::-1]))  # Enlarged 4 times.
    assert image.getpixel((4 * 65, 4 * 40)) != (0, 0, 0)
    assert image.getpixel((4 * 50, 4 * 40)) == (0, 0, 0)


@given(st.integers(1, 20_000), st.integers(1, 20_000), st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_select_window_contains_the_box_at_its_own_scale(width, height, fractions):
    corner = np.array(fractions[:2]) * [width, height]
    box = np.r_[corner, corner + np.array(fractions[2:]) ** 4 * ([width, height] - corner)].clip(0, [width, height] * 2)
    window = np.array(select_window(box, (width, height)))
    assert (np.diff([[0, 0], window[:2], box[:2], box[2:], window[2:], [width, height]], axis=0) >= 0).all()
    assert (window[2:] - window[:2]).max() <= max(10 * (box[2:] - box[:2]).max(), 64)


@pytest.mark.slow
def test_segment_small_touching_objects_in_a_large_image_have_accurate_masks(segmenter):
    pile = generate_pile("seed", 7, seed=0)
    image = Image.new("RGB", (6000, 4000), pile.image.getpixel((0, 0)))
    image.paste(pile.image, (3000, 2000))
    masks = segmenter.segment(image, np.array(list(pile.compute_boxes().values())) + [3000, 2000] * 2)
    local = CroppedMasks(masks.crops, masks.offsets - [3000, 2000], pile.instance_map.shape)
    assert np.mean([compute_iou(mask, pile.instance_map == index) for index, mask in enumerate(local, 1)]) > 0.8


@pytest.mark.slow
def test_detect_masks_gives_the_areas_of_discs(detector, segmenter, monkeypatch):
    monkeypatch.setitem(vars(detector), "segmenter", segmenter)
    detector.enroll("ball", make_examples("ball"))
    image, boxes = make_scene(5)
    expected = sorted(np.pi / 4 * (x1 - x0 + 1) ** 2 for x0, _, x1, _ in boxes["ball"])
    assert sorted(detector.detect(image, masks=True).mask_areas.tolist()) == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_add_masks_no_detections_gives_empty_fields(segmenter):
    result = segmenter.add_masks(create_result([]), Image.new("RGB", IMAGE_SIZE[::-1]))
    assert result.to_dataframe().shape == (0, 12)


@pytest.mark.slow
@pytest.mark.parametrize("boxes", [[1, 2, 3, 4], [[300, 0, 310, 10]], [[5, 5, 5, 9]], [[0, 0, float("nan"), 9]]])
def test_segment_invalid_boxes_raise_label_error(segmenter, boxes):
    with pytest.raises(LabelError):
        segmenter.segment(Image.new("RGB", (200, 100)), boxes)


def test_segmenter_directory_without_a_model_raises_model_error(tmp_path):
    with pytest.raises(ModelError, match="segmentation model"):
        Segmenter(tmp_path)
