"""Annotated images. Detectron2's Visualizer is far slower, and reads `$` in a class name as mathematics."""

from collections.abc import Sequence

import matplotlib
import numpy as np
import torch
from detectron2.structures import Instances
from PIL import Image, ImageDraw

from once_d2.data.labels.polygons import compute_corners
from once_d2.structures.keypoints import KeypointPrediction

from .fonts import select_font
from .masks import CroppedMasks
from .objects import merge_labels, sort_labels

# Light enough for black text.
_COLORS = "#4ade80 #38bdf8 #fb923c #f472b6 #facc15 #a78bfa #2dd4bf #f87171 #bef264 #fed7aa".split()  # noqa: SIM905
_MIN_LONG_SIDE = 800  # A smaller image is enlarged, so that captions do not hide it.
_MAX_LABELS_PER_CAPTION = 2
_MAX_CAPTIONED_OBJECTS = 200  # With more, captions would hide the objects.
_MASK_ALPHA = 110
_MAX_PANEL_COLUMNS = 6


def draw_detections(
    image: Image.Image, detections: Instances, class_names: Sequence[str], examples: Sequence[Sequence[float]] = ()
) -> Image.Image:
    """Draw one box for each object, or its mask and rotated box. It may draw on `image` itself.

    Args:
        image: the searched image, at any scale.
        examples: x0, y0, x1, y1 of boxes to draw in white, in the pixels of `detections.image_size`.
    """
    if (zoom := _MIN_LONG_SIDE / max(image.size)) > 1:
        image = image.resize((round(image.width * zoom), round(image.height * zoom)))
    scale = max(image.size) / max(detections.image_size)
    objects = detections if detections.has("class_scores") else merge_labels(detections, len(class_names))
    boxes = objects.pred_boxes.tensor.numpy() * scale
    colors = [_get_color(index) for index in objects.pred_classes.tolist()]
    median_side = np.median(boxes[:, 2:] - boxes[:, :2]) if len(boxes) else np.inf
    line_width = max(round(min(max(image.size) / 400, median_side / 12)), 1)

    draw = ImageDraw.Draw(image)
    for box in examples:
        corners = np.array(box) * scale + np.array([-2, -2, 2, 2]) * line_width
        draw.rectangle(corners.tolist(), outline="white", width=line_width)
    if objects.has("pred_masks"):
        _draw_masks(image, objects.pred_masks, colors, scale)
        for rotated_box, color in zip(objects.pred_rotated_boxes.tensor.tolist(), colors, strict=True):
            corners = compute_corners(rotated_box)[[0, 1, 2, 3, 0]] * scale
            draw.line(corners.ravel().tolist(), color, line_width)
    else:
        for box, color in zip(boxes[::-1].tolist(), colors[::-1], strict=True):
            draw.rectangle(box, outline=color, width=line_width)
    for points in objects.pred_keypoints if objects.has("pred_keypoints") else ():
        _draw_points(draw, points * points.new_tensor([scale, scale, 1]), 2 * line_width)
    if len(objects) <= _MAX_CAPTIONED_OBJECTS:
        _draw_captions(image, _format_captions(objects, class_names), boxes, colors, line_width)
    return image


def draw_heatmaps(image: Image.Image, prediction: KeypointPrediction, point_names: Sequence[str]) -> Image.Image:
    """One instance with its points, and then with each point's heatmap, as in the paper's Figure 5."""
    tile = prediction.tile
    crop, column_count = Image.fromarray(tile.extract_pixels(image)), min(len(point_names) + 1, _MAX_PANEL_COLUMNS)
    panels = [crop.copy()]
    points = torch.cat([tile.from_image(prediction.points[:, :2].tile(2))[:, :2], prediction.points[:, 2:]], 1)
    _draw_points(ImageDraw.Draw(panels[0]), points, 4)
    for name, heatmap in zip(point_names, prediction.heatmaps, strict=True):
        overlay = create_heatmap_overlay(heatmap / heatmap.max(), crop.size)
        panels.append(Image.alpha_composite(crop.convert("L").convert("RGBA"), overlay))
        text, font = select_font(name, 14)
        ImageDraw.Draw(panels[-1]).text((4, 2), text, "white", font, stroke_width=2, stroke_fill="black")
    montage = Image.new("RGB", (column_count * crop.width, -(-len(panels) // column_count) * crop.height))
    for index, panel in enumerate(panels):
        montage.paste(panel, (index % column_count * crop.width, index // column_count * crop.height))
    return montage


def create_heatmap_overlay(heatmap: torch.Tensor, size: tuple[int, int]) -> Image.Image:
    """[H, W] from 0 to 1 as an RGBA image of `size` (width, height), which is transparent at 0."""
    values = np.asarray(Image.fromarray(heatmap.float().numpy()).resize(size, Image.Resampling.BICUBIC)).clip(0, 1)
    return Image.fromarray(matplotlib.colormaps["turbo"](values, alpha=0.75 * np.sqrt(values), bytes=True))


def _get_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def _draw_masks(image: Image.Image, masks: CroppedMasks, colors: Sequence[str], scale: float) -> None:
    for crop, (x, y), color in zip(masks.crops, masks.offsets.tolist(), colors, strict=True):
        alpha = Image.fromarray(crop * np.uint8(_MASK_ALPHA))
        alpha = alpha.resize((max(round(alpha.width * scale), 1), max(round(alpha.height * scale), 1)))
        image.paste(color, (round(x * scale), round(y * scale)), alpha)


def _draw_points(draw: ImageDraw.ImageDraw, points: torch.Tensor, radius: int) -> None:
    for index, (x, y, score) in enumerate(points.tolist()):
        if score > 0:
            draw.ellipse([x - radius, y - radius, x + radius, y + radius], _get_color(index), "black")


def _format_captions(objects: Instances, class_names: Sequence[str]) -> list[str]:
    track_ids = objects.track_ids.tolist() if objects.has("track_ids") else [-1] * len(objects)
    captions = []
    for labels, track_id in zip(map(sort_labels, objects.class_scores), track_ids, strict=True):
        parts = [f"{class_names[index]} {score:.2f}" for index, score in labels[:_MAX_LABELS_PER_CAPTION]]
        if len(labels) > len(parts):
            parts.append(f"+{len(labels) - len(parts)}")
        captions.append((f"#{track_id} " if track_id >= 0 else "") + ", ".join(parts))
    return captions


def _draw_captions(
    image: Image.Image, captions: Sequence[str], boxes: np.ndarray, colors: Sequence[str], padding: int
) -> None:
    draw, occupied = ImageDraw.Draw(image), np.empty((0, 4))
    for caption, box, color in zip(captions, boxes, colors, strict=True):
        text, font = select_font(caption, max(image.size) // 64)
        size = np.array(draw.textbbox((padding, 0), text, font)[2:]) + padding
        if (rectangle := _find_free_rectangle(box, size, np.array(image.size), occupied)) is not None:
            occupied = np.vstack([occupied, rectangle])
            draw.rectangle(rectangle.tolist(), fill=color)
            draw.text((rectangle[0] + padding, rectangle[1]), text, "black", font)


def _find_free_rectangle(
    box: np.ndarray, size: np.ndarray, image_size: np.ndarray, occupied: np.ndarray
) -> np.ndarray | None:
    """A rectangle of `size` on the box's top or bottom edge that overlaps none of `occupied` [N, 4], if any."""
    for top in (box[1] - size[1], box[1], box[3], box[3] - size[1]):
        corner = np.maximum(np.minimum([box[0], top], image_size - size), 0)
        if not ((corner < occupied[:, 2:]) & (corner + size > occupied[:, :2])).all(1).any():
            return np.r_[corner, corner + size]
    return None
