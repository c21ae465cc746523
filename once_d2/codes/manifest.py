"""The schema of the JSON manifest in class files and checkpoints. docs/formats.md describes the keys."""

import json

from pydantic import BaseModel, NonNegativeInt, ValidationError

from once_d2 import limits
from once_d2.errors import ClassFileError

from .exemplars import Example

FORMAT_VERSION = 2


class ClassEntry(BaseModel):
    name: str
    source: str
    examples: NonNegativeInt
    evidence: list[str]  # The keys of `ClassRecord.statistics`.
    image_digests: tuple[str, ...] = ()
    label_id: int | float | str | None = None
    points: tuple[str, ...] = ()
    point_evidence: list[str] = []  # The keys of `KeypointStatistics.statistics`.
    exemplars: tuple[Example, ...] = ()
    levels: tuple[str, ...] = ()


class _Header(BaseModel):
    version: int


class Manifest(_Header):
    features: str  # The fingerprint.
    classes: list[ClassEntry]


def parse_manifest(content: bytes) -> Manifest:
    """Raises ClassFileError, naming the invalid key, unless `content` is a manifest of a supported version."""
    try:
        fields = json.loads(content)  # pydantic's own parser rejects the surrogates of undecodable file names.
        if (version := _Header.model_validate(fields).version) > FORMAT_VERSION:
            raise ClassFileError(
                f"its format is version {version} and this once_d2 reads up to {FORMAT_VERSION}; upgrade"
            )
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise ClassFileError(f"{'.'.join(map(str, ['manifest', *first['loc']]))} is invalid: {first['msg']}") from error
    except (RecursionError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ClassFileError(f"its manifest is not valid JSON ({error})") from error
    limits.check_limit("the number of classes in a file", len(manifest.classes), limits.CLASSES)
    return manifest
