"""The linear few-shot system of Mobius Labs' article: each class has its own grid of scores and of boxes.

Inside this package, boxes are x0, y0, x1, y1 in cells, and the center of cell (row, column) is (column + ½, row + ½).
"""
