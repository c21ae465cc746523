"""What is stored of a class, as flat tensors. Class files and checkpoints share this layout (docs/formats.md)."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, replace

import torch
from torch import Tensor

from once_d2 import limits
from once_d2.errors import ClassFileError, LabelError
from once_d2.legacy.class_file import migrate_names, migrate_size_sums
from once_d2.utils.names import normalize_class_name

from .exemplars import Example, ExampleTensors, Exemplars
from .keypoints import KeypointStatistics
from .manifest import FORMAT_VERSION, ClassEntry, parse_manifest
from .moments import ClassStatistics

MANIFEST = "manifest"


@dataclass(frozen=True, eq=False)
class ClassRecord:
    """Stores sufficient statistics rather than the code, so that a retrained head can still use it."""

    source: str
    examples: int  # Positive ones: those in `exemplars`, and those that only `statistics` summarizes.
    statistics: ClassStatistics  # Of the examples that are not in `exemplars`.
    box_statistics: Tensor | None = (
        None  # Of the examples in `statistics`, from the guided head: see `box_calibration`.
    )
    label_id: int | float | str | None = None  # Its id in the label file that it first came from.
    keypoints: KeypointStatistics | None = None
    size_sums: Tensor | None = None  # Of the examples in `statistics`, as `sizes` describes them.
    exemplars: Exemplars | None = None
    image_digests: tuple[str, ...] = ()  # Of the latest images in `statistics`, as `Example.digest`.

    @property
    def stored_examples(self) -> tuple[Example, ...]:
        return self.exemplars.examples if self.exemplars else ()

    def collect_image_digests(self) -> set[str]:
        """Of the images that its positives and negatives came from."""
        return {*self.image_digests, *(example.digest for example in self.stored_examples if example.box)}

    def remove_examples(self, indices: Collection[int], name: str) -> "ClassRecord":
        """Without these `stored_examples`. `name` is the class's, for messages."""
        stored = self.stored_examples
        if unknown := [index for index in indices if isinstance(index, bool) or index not in range(len(stored))]:
            raise LabelError(f"{name!r} has {len(stored)} stored examples, so there is no index {unknown[0]!r}.")
        if not self.exemplars:
            return self
        count = self.examples - sum(stored[index].kind == "positive" for index in set(indices))
        if count < 1:
            raise LabelError(f"{name!r} would have no positive example left. Remove the class instead.")
        remaining = [index for index in range(len(stored)) if index not in indices]
        return replace(self, examples=count, exemplars=self.exemplars.select(remaining))

    def get_tensors(self) -> ClassStatistics:
        """Return the tensors by their keys in a file, without the leading class index."""
        points = self.keypoints.statistics if self.keypoints else {}
        stored = self.exemplars.tensors.get_fields() if self.exemplars else {}
        return (
            {f".{key}": value for key, value in self.statistics.items()}
            | ({} if self.box_statistics is None else {":measures": self.box_statistics})
            | ({} if self.size_sums is None else {":size_sums": self.size_sums})
            | {f":exemplars.{key}": value for key, value in stored.items()}
            | {f":landmarks.{key}": value for key, value in points.items()}
        )

    @property
    def point_names(self) -> tuple[str, ...]:
        return self.keypoints.names if self.keypoints else ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ClassRecord):
            return False
        tensors, other_tensors = self.get_tensors(), other.get_tensors()
        return (
            (self.source, self.examples, self.point_names, self.stored_examples, tensors.keys())
            == (other.source, other.examples, other.point_names, other.stored_examples, other_tensors.keys())
        ) and all(value.cpu().equal(other_tensors[key].cpu()) for key, value in tensors.items())


def check_name(name: object) -> None:
    """Raise LabelError or LimitError unless `name` is a valid class name."""
    if not isinstance(name, str) or not normalize_class_name(name) or re.search("[\ud800-\udfff]", name):
        raise LabelError(f"A class name must be valid text that is not blank, got {name!r}.")
    limits.check_limit("The length of a class name", len(name), limits.NAME_CHARACTERS)


def resolve_name(name: str, known: Collection[str]) -> str:
    """Check `name`, and give its canonical form, unless a version 1 class in `known` has this exact spelling."""
    check_name(name)
    return name if name in known else normalize_class_name(name)


def rename_key[Value](by_name: Mapping[str, Value], old: str, new: str) -> dict[str, Value]:
    """Return `by_name` with the class `old` renamed to `new`, in the same order."""
    old, new = resolve_name(old, by_name), resolve_name(new, ())
    if old not in by_name:
        raise LabelError(f"There is no class {old!r} to rename.")
    if new in by_name:
        raise LabelError(f"There is a class {new!r} already. Remove it first, or choose another name.")
    return {new if name == old else name: value for name, value in by_name.items()}


def pack_records(records: Mapping[str, ClassRecord], fingerprint: str) -> dict[str, Tensor]:
    """Return the manifest and all tensors of `records`, as CPU copies. `unpack_records` is the inverse."""
    classes = [
        {"name": name, "source": record.source, "examples": record.examples, "evidence": sorted(record.statistics)}
        | ({"image_digests": record.image_digests} if record.image_digests else {})
        | ({} if record.label_id is None else {"label_id": record.label_id})
        | ({"points": each.names, "point_evidence": sorted(each.statistics)} if (each := record.keypoints) else {})
        | (
            {"exemplars": [asdict(example) for example in stored.examples], "levels": stored.levels}
            if (stored := record.exemplars)
            else {}
        )
        for name, record in records.items()
    ]
    manifest = json.dumps({"version": FORMAT_VERSION, "features": fingerprint, "classes": classes})
    tensors = {MANIFEST: torch.tensor(list(manifest.encode()), dtype=torch.uint8)}
    for index, record in enumerate(records.values()):
        for key, value in record.get_tensors().items():
            tensors[f"{index}{key}"] = value.detach().to("cpu", copy=True).contiguous()
    return tensors


def unpack_records(tensors: Mapping[str, Tensor]) -> tuple[dict[str, ClassRecord], str]:
    """The records by name, in order, and the fingerprint of the features that they were made from."""
    try:
        manifest = parse_manifest(tensors[MANIFEST].cpu().numpy().tobytes())
        records = {
            entry.name: _unpack_record(entry, tensors, index, manifest.version)
            for index, entry in enumerate(manifest.classes)
        }
    except (KeyError, TypeError) as error:
        raise ClassFileError(f"it is not a list of classes, or is damaged ({error!r})") from error
    return migrate_names(records) if manifest.version == 1 else records, manifest.features


def _unpack_record(entry: ClassEntry, tensors: Mapping[str, Tensor], index: int, version: int) -> ClassRecord:
    box_statistics, size_sums = (
        tensors[key].cpu() if key in tensors else None for key in (f"{index}:measures", f"{index}:size_sums")
    )
    if version == 1 and box_statistics is not None:
        size_sums = migrate_size_sums(box_statistics)
    keypoint_statistics = {key: tensors[f"{index}:landmarks.{key}"].cpu() for key in entry.point_evidence}
    exemplars = None
    if entry.exemplars:
        stored = [tensors[f"{index}:exemplars.{field.name}"].cpu() for field in fields(ExampleTensors)]
        if any(len(tensor) != len(entry.exemplars) for tensor in stored):
            raise ClassFileError(f"the examples that it lists for class {index} do not match their tensors")
        exemplars = Exemplars(entry.exemplars, ExampleTensors(*stored), entry.levels)
    return ClassRecord(
        source=entry.source,
        examples=entry.examples,
        statistics={key: tensors[f"{index}.{key}"] for key in entry.evidence},
        box_statistics=box_statistics,
        label_id=entry.label_id,
        keypoints=KeypointStatistics(entry.points, keypoint_statistics) if keypoint_statistics else None,
        size_sums=size_sums,
        exemplars=exemplars,
        image_digests=entry.image_digests,
    )
