"""Reading Pascal VOC XML. The loader in detectron2 0.6 does not run on current NumPy."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from detectron2.structures import BoxMode

from ..dataset import Dataset
from .building import DatasetBuilder, add_error_context, parse_crowd_flags, parse_number, read_listing, read_xml
from .geometry import bound_rectangle
from .paths import find_subdirectory, get_parent_directory, replace_directory


def read_voc_files(source: Path, paths: Iterable[Path], image_root: Path | None = None) -> Dataset:
    """Read the XML files `paths`. Difficult objects become crowd boxes, which enrollment and evaluation ignore."""
    builder = DatasetBuilder(source, BoxMode.XYXY_ABS, "xmin, ymin, xmax and ymax in pixels")
    for path in dict.fromkeys(paths):
        root = read_xml(path)
        with add_error_context(f"{path} is not valid VOC XML"):
            directories = [path.parent, get_parent_directory(path.parent)]
            if image_root:
                directories = [image_root / find_subdirectory(path, source), image_root]
            elif path.parent.name.lower() != "annotations":  # Annotations/train/ goes with images/train/.
                mirrors = (replace_directory(path.parent, "annotations", name) for name in ("jpegimages", "images"))
                directories[1:1] = mirrors
            _add_file(builder, root, path, directories)
    return builder.finish(sort_classes=True)


def read_voc_listing(listing: Path, image_root: Path | None = None) -> Dataset:
    """The images that a file of ImageSets/Main lists. In a per-class list, -1 marks those without it."""
    lines, directory = read_listing(listing), get_parent_directory(get_parent_directory(listing.parent)) / "Annotations"
    stems = [re.sub(r"\s+[01]$", "", line) for line in lines if not re.search(r"\s-1$", line)]
    return read_voc_files(listing, [directory / f"{stem}.xml" for stem in stems], image_root)


def _add_file(builder: DatasetBuilder, root: ElementTree.Element, path: Path, directories: list[Path]) -> None:
    if root.tag != "annotation":
        raise ValueError(f"it holds <{root.tag}>, not <annotation>")
    # The file's own stem comes first: <filename> is often left over from before a renaming.
    names = [path.stem, *filter(None, (root.findtext(tag, "").strip() for tag in ("filename", "path")))]
    names.sort(key=lambda name: name == path.stem or Path(name).stem != path.stem)
    image = next(filter(None, (builder.finder.find(name, directories) for name in names)), None)
    if not image and root.find("size") is None:
        raise ValueError("it gives no <size>, and its image cannot be found")
    image = image or directories[-1] / "JPEGImages" / f"{path.stem}.jpg"
    record = builder.add_image(image, root.findtext("size/width", "").strip(), root.findtext("size/height", "").strip())
    record["image_id"] = path.stem
    for element in root.findall("object"):
        # CVAT writes a box's rotation and flags as attributes.
        attributes = {each.findtext("name", ""): each.findtext("value") for each in element.iterfind("attributes/*")}
        flags = parse_crowd_flags(attributes | {child.tag: child.text for child in element})
        box = _bound_object(element, parse_number(attributes.get("rotation") or 0))
        builder.add_box(record, element.findtext("name", ""), box, **flags)


def _bound_object(element: ElementTree.Element, angle: float) -> list[float]:
    if element.find("robndbox") is not None:  # roLabelImg's rotated box, with its angle in radians.
        x, y, width, height, radians = (
            _read_number(element, f"robndbox/{tag}") for tag in ("cx", "cy", "w", "h", "angle")
        )
        return bound_rectangle([x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.degrees(radians))
    x0, y0, x1, y1 = (_read_number(element, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax"))
    return bound_rectangle([x0 - 1, y0 - 1, x1, y1], angle)  # VOC counts pixels from 1, and includes both ends.


def _read_number(element: ElementTree.Element, path: str) -> float:
    if not (text := element.findtext(path, "").strip()):
        raise ValueError(f"an object has no number at {path}")
    return parse_number(text)
