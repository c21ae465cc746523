"""Fitting a model to a new domain from a few labeled images, as a new model."""

from .training import adapt

__all__ = ["adapt"]
