"""The guided head: a small class-agnostic network predicts boxes from a code's response maps.

Inside this package, boxes are x0, y0, x1, y1 in cells, and the center of cell (row, column) is (column + ½, row + ½).
"""
