"""Networks that localize a class from its code's responses. The exemplar head and the version 1 head both use them.

Boxes are x0, y0, x1, y1 in cells, and the center of cell (row, column) is (column + ½, row + ½).

*Response maps* are [B, C, RESPONSE_MAP_COUNT, H, W]: the response of each of a code's three filters, then twice the
cosine of the middle one in whitened space.
"""

RESPONSE_MAP_COUNT = 4
