"""The procedural training domains."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from PIL import Image

from once_d2.data.dataset import get_xyxy_box, load_record_image
from once_d2.data.synthetic import generate_domain, read_synthetic_dataset
from once_d2.data.synthetic.canvas import IMAGE_SIZE, Canvas, Patch
from once_d2.data.synthetic.domains import FAMILIES, get_family_name

FIRST_INDICES = {get_family_name(index): index for index in reversed(range(100))}
generate_cached_domain = cache(generate_domain)


def test_family_frequencies_match_declared_percentages():
    expected = {name: percentage for name, (_, percentage) in FAMILIES.items()}
    assert Counter(map(get_family_name, range(100))) == expected


@pytest.mark.parametrize("family", FAMILIES)
class TestFamily:
    @pytest.fixture
    def scenes(self, family):
        return generate_cached_domain(FIRST_INDICES[family])

    def test_generate_domain_is_deterministic(self, scenes, family):
        assert generate_domain(FIRST_INDICES[family]) == scenes

    def test_generate_domain_boxes_are_inside_images(self, scenes):
        assert [(image.mode, image.size) for image, _ in scenes] == 8 * [("RGB", (448, 448))]
        boxes = np.array([box for _, objects in scenes for _, box in objects])
        assert (boxes[:, :2] >= 0).all()
        assert (boxes[:, 2:] > 0).all()
        assert (boxes[:, :2] + boxes[:, 2:] <= 448).all()

    def test_generate_domain_each_class_is_in_at_least_three_images(self, scenes):
        image_counts = Counter(label for _, objects in scenes for label in dict(objects))
        assert sorted(image_counts) == list(range(len(image_counts)))
        assert 1 <= len(image_counts) <= 8
        assert min(image_counts.values()) >= 3


def test_canvas_boxes_enclose_visible_pixels_with_bounded_occlusion():
    canvas = Canvas(Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE)))
    patch = Patch.from_image(Image.new("RGBA", (20, 10), "white"))
    assert canvas.paste_patch(patch, np.array([50, 50]), 0, max_overlap=0.3)
    assert canvas.paste_patch(patch, np.array([65, 50]), 1, max_overlap=0.3)
    assert not canvas.paste_patch(patch, np.array([35, 50]), 2, max_overlap=0.3)
    assert not canvas.paste_patch(patch, np.array([5, 5]), 2)
    assert canvas.paste_patch(patch, np.array([5, 5]), 2, min_inside=0.7)
    assert canvas.compute_boxes() == [(0, [40, 45, 15, 10]), (1, [55, 45, 20, 10]), (2, [0, 0, 15, 10])]


def test_synthetic_dataset_matches_domains_and_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    dataset = read_synthetic_dataset(2)
    assert [record["domain"] for record in dataset.records] == 8 * [0] + 8 * [1]
    assert len(set(dataset.class_names)) == len(dataset.class_names) == len(dataset.get_annotated_classes())
    for record, (_, objects) in zip(dataset.records, generate_domain(0) + generate_domain(1), strict=True):
        prefix = f"{get_family_name(record['domain'])} {record['domain']}"
        expected = [(f"{prefix}.{label}", [x, y, x + width, y + height]) for label, (x, y, width, height) in objects]
        assert [
            (dataset.class_names[each["category_id"]], get_xyxy_box(each)) for each in record["annotations"]
        ] == expected
        assert load_record_image(record).shape == (448, 448, 3)
    monkeypatch.delattr("once_d2.data.synthetic.dataset._write_dataset")
    assert read_synthetic_dataset(2) == dataset
