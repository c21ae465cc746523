"""Polygons and minimum-area rectangles of masks. Pixel (row, column) spans x from column to column + 1."""

import math

import numpy as np
import shapely
from contourpy import FillType, contour_generator

from once_d2.data.labels.polygons import join_rings

_SIMPLIFICATION_TOLERANCE = 0.4  # Pixels.


def trace_polygons(mask: np.ndarray, offset: np.ndarray) -> list[list[float]]:
    """One flat polygon for each connected part of a bool mask [h, w] whose top-left corner is at `offset` (x, y)."""
    polygons = []
    for part in _trace_parts(mask, offset):
        rings = shapely.get_rings(shapely.simplify(part, _SIMPLIFICATION_TOLERANCE))
        polygons.append(join_rings([shapely.get_coordinates(ring)[:-1] for ring in rings]).ravel().tolist())
    return polygons


def fit_rotated_box(mask: np.ndarray, offset: np.ndarray) -> list[float]:
    """One row of `CroppedMasks.compute_rotated_boxes`, for the arguments of `trace_polygons`."""
    if not (parts := _trace_parts(mask, offset)):
        return [*map(float, offset), 0.0, 0.0, 0.0]
    corners = shapely.get_coordinates(shapely.oriented_envelope(shapely.MultiPolygon(parts)))[:4]
    short_side, long_side = sorted(np.diff(corners[:3], axis=0).tolist(), key=lambda side: math.hypot(*side))
    angle = (90 - math.degrees(math.atan2(long_side[1], long_side[0]))) % 180 - 90
    return [*corners.mean(0).tolist(), math.hypot(*long_side), math.hypot(*short_side), angle]


def _trace_parts(mask: np.ndarray, offset: np.ndarray) -> list[shapely.Polygon]:
    generator = contour_generator(z=np.pad(mask, 1), fill_type=FillType.OuterOffset)
    return [
        shapely.Polygon(rings[0], rings[1:])
        for points, ring_starts in zip(*generator.filled(0.5, 2), strict=True)
        if (rings := np.split(np.asarray(points) + offset - 0.5, np.asarray(ring_starts)[1:-1]))
    ]
