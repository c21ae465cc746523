"""Polygons for label formats that have no holes, no multiple parts or no angles."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree


def join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """One ring [V, 2] that visits each of `rings` [Vi, 2] from the first one's nearest vertex, by a zero-width cut."""
    if len(rings) == 1:
        return rings[0]
    tree = KDTree(rings[0])
    insertions = []
    for ring in rings[1:]:
        distances, anchors = tree.query(ring)
        start = distances.argmin()
        insertions.append((anchors[start], np.vstack([rings[0][anchors[start]], ring[start:], ring[: start + 1]])))
    indices = np.concatenate([np.full(len(vertices), anchor) for anchor, vertices in insertions])
    return np.insert(rings[0], indices, np.vstack([vertices for _, vertices in insertions]), axis=0)


def compute_corners(rotated_box: Sequence[float]) -> np.ndarray:
    """[4, 2]: the corners of center x, center y, width, height and counterclockwise angle in degrees."""
    x, y, width, height, angle = rotated_box
    cosine, sine = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * [width / 2, height / 2]
    return offsets @ np.array([[cosine, -sine], [sine, cosine]]) + [x, y]
