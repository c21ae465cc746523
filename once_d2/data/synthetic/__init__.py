"""Procedural training domains: sets of images that share a background, a camera and a few similar classes."""

from .dataset import read_synthetic_dataset
from .domains import generate_domain

__all__ = ["generate_domain", "read_synthetic_dataset"]
