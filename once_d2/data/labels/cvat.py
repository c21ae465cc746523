"""Reading CVAT's XML, "for images" or "for video"."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from detectron2.structures import BoxMode

from ..dataset import Dataset, Record
from ..image_files import IMAGE_SUFFIXES
from .building import DatasetBuilder, add_error_context, parse_crowd_flags, parse_number
from .geometry import bound_boxes, bound_ellipse, bound_points, bound_rectangle
from .paths import list_files
from .splits import group_by_split, select_split

logger = logging.getLogger(__name__)


def read_cvat(root: Element, path: Path, image_root: Path | None, split: str | None) -> Dataset:
    """`root` is the <annotations> element of the file `path`."""
    builder = DatasetBuilder(path, BoxMode.XYXY_ABS, "xtl, ytl, xbr and ybr in pixels")
    directory = image_root or path.parent
    with add_error_context(f"{path} is not valid CVAT XML"):
        images = root.findall("image") or _convert_tracks(root, directory)
    split, images = select_split(path, group_by_split((image.get("subset"), image) for image in images), split)
    for image in images:
        with add_error_context(f"{path}, image {image.get('name')!r}"):
            name = image.attrib["name"].replace("\\", "/")
            candidates = [f"{image.get('subset')}/{name}", name] if image.get("subset") else [name]
            file = next(filter(None, (builder.finder.find(each, [directory]) for each in candidates)), directory / name)
            record = builder.add_image(file, image.get("width"), image.get("height"))
            for shapes in _group_shapes(image, path):
                _add_object(builder, record, shapes)
    return replace(builder.finish(sort_classes=True), split=split)


def _convert_tracks(root: Element, directory: Path) -> list[Element]:
    """Return an <image> for each frame. A track has a shape, interpolated by CVAT, in every frame that it is in."""
    if not (tracks := root.findall("track")):
        raise ValueError("it has no <image> and no <track>")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise ValueError("it has the tracks of several videos; export each task, or use CVAT for images")
    frames: dict[int, list[Element]] = defaultdict(list)
    for track in tracks:
        for shape in track.findall("*[@frame]"):
            shape.attrib |= {key: value for key, value in track.items() if key in ("label", "group_id")}
            frames[int(shape.attrib["frame"])].append(shape)
    first, last = (int(root.findtext(f"meta/*/{tag}") or 0) for tag in ("start_frame", "stop_frame"))
    size = {side: root.findtext(f"meta//original_size/{side}", "") for side in ("width", "height")}
    matches = ((re.fullmatch(r"frame_(\d+)", file.stem), file) for file in list_files(directory, IMAGE_SUFFIXES))
    files = {int(match[1]): file for match, file in matches if match}
    images = []
    for index in sorted({*frames, *(index for index in files if first <= index <= last)}):
        shapes = [shape for shape in frames[index] if not _is_outside(shape)]
        if index in files:
            images.append(Element("image", size, name=os.path.relpath(files[index], directory)))
            images[-1].extend(shapes)
        elif shapes:
            raise ValueError(f"the image frame_{index:06} is not in {directory}; export with Save images")
    return images


def _is_outside(shape: Element) -> bool:
    if shape.tag == "skeleton":
        return all(map(_is_outside, shape.findall("points")))
    return shape.get("outside") == "1"


def _group_shapes(image: Element, path: Path) -> list[list[Element]]:
    """A group's shapes with one label are parts of one object, unless they are all boxes or all skeletons."""
    groups = defaultdict(list)
    for index, shape in enumerate(image):
        if shape.tag in ("points", "polyline"):
            logger.warning("%s: the %s %r has no area; skipped.", path, shape.tag, shape.get("label"))
        elif shape.tag != "tag" and not _is_outside(shape):
            group = shape.get("group_id", "0")
            groups[index if group == "0" else (shape.attrib["label"], group)].append(shape)
    objects = []
    for shapes in groups.values():
        are_separate = {shape.tag for shape in shapes} in ({"box"}, {"skeleton"})
        objects += [[shape] for shape in shapes] if are_separate else [shapes]
    return objects


def _add_object(builder: DatasetBuilder, record: Record, shapes: Sequence[Element]) -> None:
    label = shapes[0].attrib["label"]
    attributes = {each.get("name", ""): each.text for shape in shapes for each in shape.findall("attribute")}
    extras = parse_crowd_flags(attributes)
    for skeleton in (shape for shape in shapes if shape.tag == "skeleton"):
        keypoints = {keypoint.attrib["label"]: keypoint for keypoint in skeleton.findall("points")}
        names = builder.categories[builder.add_class(label)].setdefault("keypoints", list(keypoints))
        if unknown := set(keypoints) - set(names):
            raise ValueError(f"only some skeletons of {label!r} have the keypoint {min(unknown)!r}")
        extras["keypoints"] = [value for name in names for value in _parse_keypoint(keypoints.get(name))]
    outlines = [shape for shape in shapes if shape.tag != "skeleton"] or shapes
    builder.add_box(record, label, bound_boxes([_bound_shape(shape) for shape in outlines]), **extras)


def _parse_keypoint(keypoint: Element | None) -> list[float]:
    if keypoint is None or _is_outside(keypoint):
        return [0, 0, 0]
    ((x, y),) = _parse_points(keypoint)
    return [x, y, 1 if keypoint.get("occluded") == "1" else 2]


def _parse_points(shape: Element) -> list[list[float]]:
    return [[parse_number(value) for value in point.split(",")] for point in shape.attrib["points"].split(";")]


def _bound_shape(shape: Element) -> list[float]:
    def parse_numbers(*keys: str) -> list[float]:
        return [parse_number(shape.attrib[key]) for key in keys]

    angle = parse_number(shape.get("rotation") or 0)
    match shape.tag:
        case "box":
            return bound_rectangle(parse_numbers("xtl", "ytl", "xbr", "ybr"), angle)
        case "ellipse":
            x, y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
            return bound_ellipse(x, y, radius_x, radius_y, angle)
        case "polygon":
            return bound_points(_parse_points(shape))
        case "mask":
            left, top, width, height = parse_numbers("left", "top", "width", "height")
            return [left, top, left + width, top + height]
        case "cuboid":
            corners = [f"{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in "12"]
            return bound_points([parse_numbers(f"x{corner}", f"y{corner}") for corner in corners])
        case "skeleton":
            points = [_parse_points(point)[0] for point in shape.findall("points") if not _is_outside(point)]
            return bound_points(2 * points)  # A single point gives an empty box.
    raise ValueError(f"it has the unknown shape <{shape.tag}>")
