"""Label files in the formats that labeling tools write. docs/formats.md describes each."""

from .reading import read_labels

__all__ = ["read_labels"]
