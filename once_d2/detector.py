"""The public API: enroll classes from a few boxes, and detect them."""

import copy
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from numpy.typing import ArrayLike

from . import limits, model_zoo
from .checkpoint import OnceCheckpointer
from .codes import ClassRecord, Example
from .codes.class_file import compute_record_digest, lock_class_file, read_class_file, write_class_file
from .codes.class_store import Classes, ClassParameters, get_records
from .codes.records import rename_key, resolve_name
from .data import Dataset, read_labels
from .data.boxes import validate_boxes
from .data.examples import Examples, KeypointExamples, read_examples, read_keypoint_examples
from .data.image_files import Images, load_images
from .data.keypoints import validate_keypoint_names
from .data.media.images import ImageLike, describe_image, load_pil_image
from .errors import ClassFileError, LabelError, ModelError
from .inference.enrollment import enroll, enroll_dataset
from .inference.fingerprints import check_model_fingerprint, compute_fingerprint
from .inference.keypoints import locate_keypoints
from .inference.snapshot import Snapshot
from .legacy.fallback import build_predictor
from .modeling import ONCE
from .results.objects import merge_labels
from .results.result import DetectionResult
from .structures.keypoints import KeypointPrediction

if TYPE_CHECKING:
    from .segmentation import Segmenter

logger = logging.getLogger(__name__)


class Detector:
    """An image is a path, a PIL image, or an RGB array or tensor. Boxes are x0, y0, x1, y1 in upright pixels.

    Bad input raises a subclass of ValueError or OSError, and changes nothing.

    Threads may share one. Class changes are serialized, and a search uses the classes as they were at its start.
    """

    def __init__(self, cfg: CfgNode, *, base_classes: bool = False):
        """Build from a config whose MODEL.WEIGHTS is set. Most callers want `load`."""
        if not cfg.MODEL.WEIGHTS:
            raise ModelError("MODEL.WEIGHTS is empty, and an untrained model detects nothing.")
        with torch.random.fork_rng(devices=[]):  # Initializing the layers draws random numbers.
            self.model: ONCE = build_model(cfg).eval()
        OnceCheckpointer(self.model).load(cfg.MODEL.WEIGHTS)
        self.predictor = build_predictor(cfg, self.model)
        self._base_records = self.model.code_book.records
        self._classes: Classes = self.model.solve_base_classes() if base_classes else {}
        self._write_lock = threading.RLock()
        self._file_digests: set[bytes] = set()  # Of the classes that it has loaded or saved, and so may replace.

    @classmethod
    def load(
        cls,
        model: str | os.PathLike = model_zoo.DEFAULT_MODEL,
        *,
        base_classes: bool = False,
        device: str | torch.device | None = None,
    ) -> Self:
        """
        Args:
            model: a name in the model zoo, or a training run's directory.
            base_classes: also detect the classes that it was trained on.
            device: by default CUDA if there is one, else the CPU.
        """
        return cls(model_zoo.get_trained_config(model, device), base_classes=base_classes)

    @property
    def class_names(self) -> list[str]:
        """What `pred_classes` indexes."""
        return self.get_snapshot().class_names

    @property
    def default_threshold(self) -> float:
        """What `threshold=None` means."""
        return self.predictor.default_threshold

    @property
    def point_names(self) -> dict[str, tuple[str, ...]]:
        """For each class that has landmarks."""
        return self.get_snapshot().point_names

    @cached_property
    def segmenter(self) -> "Segmenter":
        """What `masks=True` uses. It is loaded on first use, unless another one was assigned."""
        from .segmentation import Segmenter  # It needs the `masks` extra.

        return Segmenter(device=self.model.device)

    def get_snapshot(self) -> Snapshot:
        """The classes as they are now, with `detect`, `detect_each` and the `class_names` that their results index."""
        return Snapshot(self.predictor, self._classes)

    def copy(self) -> Self:
        """A detector with the same classes that shares this one's model. Changing either does not affect the other."""
        with self._write_lock:
            other = copy.copy(self)
            other._write_lock, other._file_digests = threading.RLock(), set(self._file_digests)
        return other

    def get_class_records(self) -> dict[str, ClassRecord]:
        """What is stored of each class, by name, in the order of `class_names`."""
        return get_records(self._classes)

    def replace_classes(self, records: Mapping[str, ClassRecord]) -> None:
        """Have exactly these classes, which came from `get_class_records` of a detector with the same backbone."""
        with self._write_lock:
            self._classes = self._solve_classes(records)

    def enroll(
        self,
        name: str,
        examples: Examples = (),
        *,
        source: str | None = None,
        negatives: Examples = (),
        background: Images = (),
        unlabelled: Images = (),
    ) -> None:
        """Learn a class from (image, boxes) pairs, or add them to a known one. Not every instance needs a box.

        Args:
            source: how its code is made. By default the model's own way, or the way that a known class was made.
            negatives: (image, boxes) pairs around things that must not be taken for it.
            background: a directory, or images, with no instance of it. Detections there become negatives.
            unlabelled: the same, but they may contain it, so they only add to its context statistics.
        """
        name = self._resolve_name(name)
        with self._write_lock:
            self._classes = enroll(
                self.predictor,
                self._classes,
                [name],
                read_examples(name, examples),
                source,
                negatives=read_examples(name, negatives),
                background=load_images(background),
                unlabeled=load_images(unlabelled),
            )

    def enroll_landmarks(
        self,
        name: str,
        examples: KeypointExamples,
        point_names: Sequence[str] | None = None,
        *,
        source: str | None = None,
    ) -> None:
        """Learn a class and its landmarks from (image, box, points), or add them to a known one.

        Args:
            examples: points are [P, 3]: x, y and visibility, which is 0 unlabeled, 1 occluded or 2 visible.
            point_names: by default the class's own, or numbers. Names that tell left from right make better use of
                each example.
            source: as for `enroll`. It makes the points' filters too.
        """
        name = self._resolve_name(name)
        example_list = list(examples) if isinstance(examples, Iterable) else []
        if not example_list or not all(
            isinstance(example, tuple | list) and len(example) == 3 for example in example_list
        ):
            raise LabelError(f"The examples of {name!r} must be a list of one or more (image, box, points).")
        names = self.point_names.get(name) if point_names is None else validate_keypoint_names(point_names, repr(name))
        boxes: Iterable[Any] = ((image, [box]) for image, box, _ in example_list)
        keypoint_annotations = read_keypoint_examples(name, example_list, names)
        with self._write_lock:
            self._classes = enroll(
                self.predictor,
                self._classes,
                [name],
                read_examples(name, boxes),
                source,
                keypoint_annotations=keypoint_annotations,
            )

    def enroll_dataset(
        self,
        labels: str | os.PathLike | Dataset,
        shots: int | None = None,
        *,
        seed: int = 0,
        source: str | None = None,
        image_root: str | os.PathLike | None = None,
        background: Images = (),
        unlabelled: Images = (),
    ) -> list[str]:
        """Enroll every class that has boxes in a label file or directory, with any landmarks. Returns their names.

        Args:
            shots: use at most this many boxes of a class, drawn with `seed`. By default all.
            image_root: where the images are, if not where the format usually has them.
        """
        dataset = labels if isinstance(labels, Dataset) else read_labels(labels, image_root, "train")
        dataset = dataset.sample(shots, seed)
        with self._write_lock:
            self._classes = enroll_dataset(
                self.predictor,
                self._classes,
                dataset,
                source,
                background=load_images(background),
                unlabeled=load_images(unlabelled),
            )
        return dataset.filter_annotated().class_names

    def detect(self, image: ImageLike, threshold: float | None = None, *, masks: bool = False) -> DetectionResult:
        """Instances on the CPU, best first, with `pred_boxes`, `scores` (0 to 1) and `pred_classes`.

        If any class has landmarks, also `pred_keypoints` [N, max points, 3], with zeros where a class has fewer.

        Args:
            threshold: the minimum score. None is the model's default; 0 gives the full ranking, as for AP.
            masks: also give `pred_masks`, `mask_areas` and `pred_rotated_boxes`.
        """
        result = self.get_snapshot().detect(image, threshold)
        return self.segmenter.add_masks(result, image) if masks else result

    def detect_each(
        self, images: Iterable[ImageLike], threshold: float | None = None, *, joint: bool = False, progress: bool = True
    ) -> Iterator[DetectionResult]:
        """`detect` on a stream of any length. The next images are decoded meanwhile; a GPU takes them in batches.

        Args:
            joint: score as `detect_objects` does, with the other classes' examples as each class's negatives.
            progress: show a progress bar in a terminal or a notebook.
        """
        return self.get_snapshot().detect_each(images, threshold, joint=joint, progress=progress)

    def detect_objects(
        self, image: ImageLike, threshold: float | None = None, *, masks: bool = False
    ) -> DetectionResult:
        """Like `detect`, with one box for each object however many classes find it.

        Here classes do affect each other: each has the other classes' examples as negatives. `pred_classes` is an
        object's best label. `class_scores` [N, classes] has its labels that reach the threshold, and 0 for the rest.
        """
        snapshot = self.get_snapshot()
        result = merge_labels(snapshot.detect(image, threshold, joint=True), len(snapshot.classes))
        return self.segmenter.add_masks(result, image) if masks else result

    def locate_landmarks(self, name: str, image: ImageLike, boxes: ArrayLike) -> torch.Tensor:
        """The points [N, P, 3] (x, y, score) of the instances in boxes [N, 4]. One that no example had scores 0."""
        keypoints = [each.points for each in self.landmark_heatmaps(name, image, boxes)]
        return (
            torch.stack(keypoints) if keypoints else torch.zeros(0, len(self.point_names[self._resolve_name(name)]), 3)
        )

    def landmark_heatmaps(self, name: str, image: ImageLike, boxes: ArrayLike) -> list[KeypointPrediction]:
        """Like `locate_landmarks`, with each instance's heatmaps and the part of the image that they cover."""
        parameters = self._classes.get(self._resolve_name(name))
        if not (keypoint_codes := parameters and parameters.keypoint_codes):
            raise LabelError(f"There is no class {name!r} with landmarks.")
        pil_image = load_pil_image(image)
        if isinstance(boxes, Sized) and not len(boxes):
            return []
        valid_boxes = torch.tensor(
            validate_boxes(boxes, pil_image.height, pil_image.width, describe_image(image))
        ).float()
        return [locate_keypoints(self.model, keypoint_codes, pil_image, box) for box in valid_boxes]

    def heatmap(self, name: str, image: ImageLike) -> torch.Tensor:
        """Return the class's center scores [rows, columns], from 0 to 1, on a grid that spans the image."""
        return self.predictor.compute_heatmap(image, self._get_class(name))

    def list_examples(self, name: str) -> list[Example]:
        """The positives, negatives and unlabeled images that a class stores individually, oldest first."""
        return list(self._get_class(name).record.stored_examples)

    def remove_example(self, name: str, index: int) -> None:
        """Undo the enrollment of `list_examples(name)[index]`. Later examples move up by one."""
        name = self._resolve_name(name)
        with self._write_lock:
            record = self._get_class(name).record.remove_examples([index], name)
            self.replace_classes(self.get_class_records() | {name: record})

    def remove(self, name: str) -> None:
        """Remove a class. Those after it in `class_names` move up by one."""
        name = self._resolve_name(name)
        with self._write_lock:
            if name not in self._classes:
                raise LabelError(f"There is no class {name!r} to remove.")
            self._classes = {other: each for other, each in self._classes.items() if other != name}

    def rename(self, old: str, new: str) -> None:
        """Rename a class. It keeps its index in `class_names`."""
        with self._write_lock:
            self._classes = rename_key(self._classes, old, new)

    def save_classes(self, path: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Write the classes that were enrolled, added to or loaded. Untouched base classes stay with the model.

        Classes in the file that this detector never loaded or saved stay in it. It is an error if one of those has the
        name of one of the detector's, or if the file is not a class file for this model.

        Args:
            overwrite: replace the file, whatever it holds.
        """
        with nullcontext() if overwrite else lock_class_file(path):
            saved = {
                name: record for name, record in self.get_class_records().items() if not self._is_base(name, record)
            }
            digests = {compute_record_digest(name, record) for name, record in saved.items()}
            is_new = overwrite or not Path(path).exists() or not Path(path).stat().st_size
            records = saved if is_new else self._read_other_classes(path, saved) | saved
            write_class_file(path, records, compute_fingerprint(self.model, records.values()))
            self._file_digests |= digests

    def load_classes(self, path: str | os.PathLike) -> None:
        """Add a class file's classes. One that differs from an enrolled class of the same name is an error."""
        records, fingerprint = read_class_file(path)
        with self._write_lock:
            known = {name: self._classes[name].record for name in records if name in self._classes}
            overridden = [name for name, record in known.items() if self._is_base(name, record)]
            try:
                check_model_fingerprint(self.model, fingerprint, records.values())
                if clashes := [name for name in known if name not in overridden and known[name] != records[name]]:
                    raise ValueError(f"{clashes} are already enrolled with other examples; remove them first")
                self.replace_classes(self.get_class_records() | records)
            except ValueError as error:
                raise ClassFileError(f"Cannot use the class file {path}: {error}") from error
            except (KeyError, IndexError, RuntimeError) as error:
                raise ClassFileError(f"The class file {path} is damaged: {error!r}") from error
            self._file_digests |= {compute_record_digest(name, record) for name, record in records.items()}
        if overridden:
            logger.warning("Using %s in place of the model's own %s", path, ", ".join(overridden))

    def _read_other_classes(self, path: str | os.PathLike, saved: dict[str, ClassRecord]) -> dict[str, ClassRecord]:
        """The file's classes that saving `saved` must keep."""
        try:
            records, fingerprint = read_class_file(path)
            others = {
                name: record
                for name, record in records.items()
                if compute_record_digest(name, record) not in self._file_digests and record != saved.get(name)
            }
            if others:
                check_model_fingerprint(self.model, fingerprint, others.values())
            if clashes := [name for name in others if name in saved]:
                raise ClassFileError(f"it has other examples of {clashes}, which this detector never loaded")
        except ValueError as error:
            raise ClassFileError(f"Did not save to {path}: {error}. Pass overwrite=True to replace it.") from error
        return others

    def _solve_classes(self, records: Mapping[str, ClassRecord]) -> Classes:
        """Reuses the solutions of the records that the detector has already."""
        limits.check_limit("The number of classes", len(records), limits.CLASSES)
        parameters = {name: each for name, each in self._classes.items() if records.get(name) is each.record}
        parameters |= self.model.solver.solve_classes(
            {name: records[name] for name in records if name not in parameters}
        )
        return {name: parameters[name] for name in records}

    def _resolve_name(self, name: str) -> str:
        return resolve_name(name, self._classes)

    def _get_class(self, name: str) -> ClassParameters:
        if not (parameters := self._classes.get(self._resolve_name(name))):
            raise LabelError(f"There is no class {name!r}.")
        return parameters

    def _is_base(self, name: str, record: ClassRecord) -> bool:
        return record is self._base_records.get(name)
