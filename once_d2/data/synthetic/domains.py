"""Selecting a domain's family and rendering its images."""

from collections import Counter

import numpy as np

from ..datasets.generated import Scene
from .camera import Camera
from .families.colors import build_color_domain, build_random_color_domain
from .families.crowds import build_crowd_domain
from .families.defects import build_defect_domain
from .families.details import build_detail_domain
from .families.elongated import build_elongated_domain
from .families.glyphs import build_glyph_domain
from .families.objects import build_object_domain
from .sampling import Rng, choose_option
from .style import Domain, sample_style

IMAGES_PER_DOMAIN = 8
MIN_IMAGES_PER_CLASS = 3
FAMILIES = {  # The builder and the percentage of domains.
    "color": (build_color_domain, 15),
    "random_color": (build_random_color_domain, 8),
    "detail": (build_detail_domain, 15),
    "glyph": (build_glyph_domain, 18),
    "crowd": (build_crowd_domain, 10),
    "elongated": (build_elongated_domain, 12),
    "defect": (build_defect_domain, 12),
    "object": (build_object_domain, 10),
}
_FAMILY_CYCLE = [name for name, (_, percentage) in FAMILIES.items() for _ in range(percentage)]
_CYCLE_STRIDE = 37  # Coprime with the cycle's length, so consecutive indices interleave the families.
_MAX_RENDER_ATTEMPTS = 3


def get_family_name(index: int) -> str:
    return _FAMILY_CYCLE[index * _CYCLE_STRIDE % len(_FAMILY_CYCLE)]


def generate_domain(index: int) -> list[Scene]:
    """The images of domain `index`. Labels are consecutive from 0, each in MIN_IMAGES_PER_CLASS images or more."""
    style = sample_style(np.random.default_rng(index))
    build_domain, _ = FAMILIES[get_family_name(index)]
    domain = build_domain(style)
    camera = Camera(style, domain)
    scenes = [_render_scene(domain, labels) for labels in _sample_presence(style.rng, domain.class_count)]
    # A class that could not be placed often enough is unlabeled in every image, like the distractors.
    image_counts = Counter(label for _, objects in scenes for label in {label for label, _ in objects})
    kept = [label for label in range(domain.class_count) if image_counts[label] >= MIN_IMAGES_PER_CLASS]
    return [
        (camera.capture_image(image), [(kept.index(label), box) for label, box in objects if label in kept])
        for image, objects in scenes
    ]


def _sample_presence(rng: Rng, class_count: int) -> list[list[int]]:
    """For each image, the labels to draw: at least one, in random order."""
    is_present = rng.random((IMAGES_PER_DOMAIN, class_count)) < choose_option(rng, [0.1, 0.3, 0.6, 1])
    for label in range(class_count):
        is_present[rng.permutation(IMAGES_PER_DOMAIN)[: MIN_IMAGES_PER_CLASS + 1], label] = True
    for row in is_present:
        row[rng.integers(class_count)] |= not row.any()
    return [rng.permutation(row.nonzero()[0]).tolist() for row in is_present]


def _render_scene(domain: Domain, labels: list[int]) -> Scene:
    for _ in range(_MAX_RENDER_ATTEMPTS):
        canvas = domain.render(labels)
        objects = canvas.compute_boxes()
        if {label for label, _ in objects}.issuperset(labels):
            break
    return canvas.image, objects
