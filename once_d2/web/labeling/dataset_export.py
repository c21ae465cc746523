"""Exporting the annotations as a dataset with images and a train/val split."""

import hashlib
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import yaml
from detectron2.structures import BoxMode
from PIL import ExifTags, Image

from once_d2.data import Dataset
from once_d2.data.keypoints import get_flip_indices
from once_d2.data.labels.writing import write_labels
from once_d2.data.media.images import load_first_page
from once_d2.errors import ImageError, LabelError
from once_d2.results.reports import add_mask_annotations
from once_d2.utils.files import check_directory_is_new, check_output_directory, create_directory_atomically

from ..image_store import ImageStore
from .proposals import POSITIVE_STATUSES
from .session import LabelingSession
from .store import AnnotationStore, Row

_MAX_STEM_BYTES = 200
_JPEG_QUALITY = 95


@dataclass
class LabeledImages:
    """Each of `dataset`'s records also has the image's "name" and "is_reviewed"."""

    dataset: Dataset
    skipped: list[str] = field(default_factory=list)  # A message for each image that is left out.


def collect_labels(images: ImageStore, store: AnnotationStore, session: LabelingSession | None = None) -> LabeledImages:
    """Return the reviewed images with the user's boxes.

    Args:
        session: if given, the unreviewed images are included too. They have the user's boxes, and the proposals that
            reach their class's threshold. Images without a current search result are searched first.
    """
    names = images.list_names()
    if session:
        session.search.scan_directory()
        session.search.update_classes()
    with store.begin_read() as transaction:
        rows = {row["id"]: row for row in transaction.run_query("SELECT * FROM images")}
        rules = session.get_rules(transaction) if session else None
        classes = {row["name"]: row["keypoint_names"] for row in transaction.list_classes()}
        annotations = {name: transaction.list_annotations(name) for name in rows}
    keypoint_names = dict(rules.keypoint_names if rules else {}) | classes
    labels = {name: index for index, name in enumerate(keypoint_names)}
    categories = {name: {"keypoints": list(points)} if points else {} for name, points in keypoint_names.items()}
    result = LabeledImages(Dataset(str(store.path), [], list(labels), categories))
    point_count = max(map(len, keypoint_names.values()), default=0)
    reviewed = {name for name, row in rows.items() if row["is_reviewed"]}
    for name in sorted(reviewed.union(names) if session else reviewed):
        try:
            boxes = [each for each in annotations.get(name, ()) if each["status"] in POSITIVE_STATUSES]
            height, width = _check_image(images, name, rows.get(name), boxes)
            if session and rules and name not in reviewed:
                if error := session.search.search_image(name).error:
                    raise ImageError(error)
                with store.begin_read() as transaction:
                    proposals = session.list_proposals(transaction, name, rules)
                boxes += [each for each in proposals if each["score"] >= rules.thresholds[each["class_name"]]]
        except (ImageError, FileNotFoundError, LabelError) as error:
            result.skipped.append(f"{name}: {error}")
            continue
        result.dataset.records.append(
            {"name": name, "is_reviewed": name in reviewed, "file_name": str(images.get_path(name))}
            | {"image_id": len(result.dataset.records) + 1, "height": height, "width": width}
            | {"annotations": [_convert_annotation(each, labels, keypoint_names, point_count) for each in boxes]}
        )
    return result


def split_records(records: Sequence[Row], val_fraction: float, seed: int) -> dict[str, list[Row]]:
    """Return the "train" and "val" records. The split depends on the images' names and on `seed` only.

    If any image is reviewed, the validation images are, so that a model is not validated on predictions.
    """
    candidates = [record["name"] for record in records if record["is_reviewed"]] or [r["name"] for r in records]
    # Detectron2 cannot read a VOC image set with a single line.
    min_count = min(2, len(records) // 2) if val_fraction else 0
    val_count = min(max(round(val_fraction * len(candidates)), min_count), len(records) - 1)
    val_names = set(sorted(candidates, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())[:val_count])
    return {
        "train": [record for record in records if record["name"] not in val_names],
        "val": [record for record in records if record["name"] in val_names],
    }


def check_export_options(output_directory: Path, val_fraction: float) -> None:
    if not 0 <= val_fraction < 1:
        raise ValueError(f"val_fraction must be at least 0 and less than 1, got {val_fraction}.")
    check_output_directory(output_directory)
    check_directory_is_new(output_directory)


def write_dataset(
    labeled: LabeledImages, output_directory: Path, format: str, val_fraction: float, seed: int
) -> dict[str, int]:
    """Write a new directory in one of the formats of docs/labeling.md. Returns each split's size."""
    check_export_options(output_directory, val_fraction)
    if not labeled.dataset.records:
        cause = (
            labeled.skipped[0] if labeled.skipped else "No image is reviewed. Review one, or include the unreviewed."
        )
        raise LabelError(f"There is no image to export. {cause}")
    layout, _, mask_task = format.partition("-")
    all_records = _segment_boxes(labeled.dataset.records) if mask_task else labeled.dataset.records
    splits, used_stems = split_records(all_records, val_fraction, seed), set[str]()
    with create_directory_atomically(output_directory) as root:
        for split, records in splits.items():
            image_directory = root / ("JPEGImages" if format == "voc" else f"{split}/images")
            image_directory.mkdir(parents=True, exist_ok=True)
            copies = [
                record | {"file_name": str(_copy_image(record, image_directory, used_stems, format == "voc"))}
                for record in records
            ]
            made_by = "" if all(record["is_reviewed"] for record in records) and not mask_task else "once_d2"
            with TemporaryDirectory() as temporary:
                labels = Path(temporary, "labels")
                write_labels(
                    labeled.dataset.with_records(copies),
                    labels,
                    format.replace("coco-seg", "coco"),
                    image_directory,
                    made_by,
                )
                _LAYOUTS[layout](labels, root, split)
        if layout == "yolo":
            _complete_yolo_description(root / "data.yaml", has_val=bool(splits["val"]))
        if labeled.skipped:
            (root / "skipped.log").write_text("".join(f"{line}\n" for line in labeled.skipped), "utf-8")
    return {split: len(records) for split, records in splits.items()}


def _segment_boxes(records: Sequence[Row]) -> list[Row]:
    """Return copies of `records` in which each box has a predicted mask."""
    from once_d2.segmentation import Segmenter  # It needs the `masks` extra.

    segmenter, segmented = Segmenter(), []
    for record in records:
        if annotations := record["annotations"]:
            masks = segmenter.segment(load_first_page(record["file_name"]), [each["bbox"] for each in annotations])
            annotations = add_mask_annotations(annotations, masks)
        segmented.append(record | {"annotations": annotations})
    return segmented


def _check_image(images: ImageStore, name: str, row: Row | None, boxes: Sequence[Row]) -> tuple[int, int]:
    """Return the image's height and width, if its labels are usable."""
    height, width = images.read_size(name)
    if row and (row["height"], row["width"]) != (height, width):
        raise LabelError(f"It is {width}x{height}, but was labeled at {row['width']}x{row['height']}.")
    if any(box["class_name"] is None for box in boxes):
        raise LabelError("It has a box without a class.")
    return height, width


def _convert_annotation(box: Row, labels: dict[str, int], keypoint_names: dict, point_count: int) -> Row:
    """Return an annotation in Detectron2's format. With `point_count`, a box without keypoints has unlabeled ones."""
    points = box["keypoints"] or [[0, 0, 0]] * (len(keypoint_names[box["class_name"]]) or point_count)
    annotation = {"bbox": box["box"], "bbox_mode": BoxMode.XYXY_ABS, "category_id": labels[box["class_name"]]}
    return annotation | ({"keypoints": [value for point in points for value in point]} if points else {})


def _copy_image(record: Row, directory: Path, used_stems: set[str], needs_jpeg: bool) -> Path:
    """Copy the file if every trainer decodes it to the labeled pixels, else save those pixels. Returns the new path."""
    stem = re.sub(r"[^\w-]", "_", str(PurePosixPath(record["name"]).with_suffix("")))
    stem = stem.encode()[-_MAX_STEM_BYTES:].decode(errors="ignore")
    stem = next(s for n in count(1) if (s := stem if n == 1 else f"{stem}_{n}").casefold() not in used_stems)
    used_stems.add(stem.casefold())
    try:
        with Image.open(record["file_name"], formats=["JPEG", "PNG"]) as image:
            suffix = ".png" if image.format == "PNG" and not needs_jpeg else ".jpg"
            is_portable = (
                image.format == ("PNG" if suffix == ".png" else "JPEG")
                and all(tile.args in ("RGB", "L", ("RGB", ""), ("L", "")) for tile in image.tile)  # 8 bits a sample.
                and not image.has_transparency_data
                and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            )
    except (OSError, Image.DecompressionBombError):
        suffix, is_portable = ".jpg" if needs_jpeg else ".png", False
    path = directory / f"{stem}{suffix}"
    if is_portable:
        shutil.copyfile(record["file_name"], path)
    else:
        load_first_page(record["file_name"]).save(path, quality=_JPEG_QUALITY)
    return path


def _arrange_coco(labels: Path, root: Path, split: str) -> None:
    shutil.copytree(labels, root / split, dirs_exist_ok=True)


def _arrange_yolo(labels: Path, root: Path, split: str) -> None:
    shutil.move(labels / "data.yaml", root / "data.yaml")
    shutil.copytree(labels, root / split, dirs_exist_ok=True)


def _arrange_voc(labels: Path, root: Path, split: str) -> None:
    (labels / "ImageSets/Main/default.txt").rename(labels / f"ImageSets/Main/{split}.txt")
    shutil.copytree(labels, root, dirs_exist_ok=True)


def _complete_yolo_description(path: Path, *, has_val: bool) -> None:
    description = yaml.safe_load(path.read_text("utf-8"))
    description |= {"train": "train/images", "val": "val/images" if has_val else "train/images"}
    name_lists = {tuple(names) for names in description.get("kpt_names", {}).values() if names}
    if len(name_lists) == 1 and (flip_indices := get_flip_indices(name_lists.pop())):
        description["flip_idx"] = flip_indices
    path.write_text(yaml.safe_dump(description, allow_unicode=True, sort_keys=False), "utf-8")


_LAYOUTS: dict[str, Callable[[Path, Path, str], None]] = {
    "coco": _arrange_coco,
    "yolo": _arrange_yolo,
    "voc": _arrange_voc,
}
