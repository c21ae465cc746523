"""The paper's head, where a class's code is the whole 1x1 convolution, and the two ways that it gets codes.

Inside this package, boxes are x0, y0, x1, y1 in cells, and cell (row, column) starts at the point (column, row).
"""
