"""Labeling training images with an ensemble of public detectors. The detectors need the `annotate` extra."""
