"""The exemplar head: it proposes boxes for a class, and scores each by comparing it with each of the class's examples.

Inside this package, boxes are x0, y0, x1, y1 in cells, and the center of cell (row, column) is (column + ½, row + ½).

Shapes: B images; C classes an image; P = B * C (image, class) pairs, image-major; R boxes a pair; J examples a class;
L backbone levels; N = H * W cells; D channels.
"""
