"""Boxes, tiles and keypoints, which all other packages share."""
