"""Reading a CSV file with one box in each row."""

import csv
import io
import re
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from detectron2.structures import BoxMode

from once_d2.errors import LabelError

from ..dataset import Dataset, Record
from .building import DatasetBuilder, add_error_context, parse_crowd_flags, parse_number, read_text
from .splits import group_by_split, select_split

# Where a spreadsheet may start a cell, if a formula or an escaped one follows. Some locales split lines at semicolons.
_CELL_START, _FORMULA = r"(^|[;\t\r\n])", r"""(?=[\s"]*[=+\-@'\uff1d\uff0b\uff0d\uff20])"""

# Headers in lower case, with only their letters and digits.
_IMAGE = ("filename", "imagepath", "imagename", "image", "filepath", "file", "path", "imageid")
_CLASS = ("class", "classname", "label", "labelname", "category", "categoryname", "name")
_CORNERS = ["xmin ymin xmax ymax", "x0 y0 x1 y1", "x1 y1 x2 y2", "left top right bottom"]
_SIZES = ["x y width height", "x y w h", "left top width height", "bboxx bboxy bboxwidth bboxheight"]
_SPLIT = ("split", "subset", "set")
_ROTATION = ("rotation", "angle", "theta")
_HEADER_ROWS = 20  # A title may come before it.
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d\d?|\d{4,})|-?(0|\d{4,}),\d+")  # Where it cannot mark thousands.


@dataclass(frozen=True)
class _Header:
    delimiter: str
    rows_above: int
    cells: list[str]
    box: str  # One of _CORNERS or _SIZES.
    columns: list[int | None]  # Of the image, the class, the box's four values, and the image's two sides.


def escape_formulas(text: str) -> str:
    """Insert a ' wherever a spreadsheet could take `text` for a formula."""
    return re.sub(_CELL_START + _FORMULA, r"\1'", text)


def read_table(path: Path, image_root: Path | None, split: str | None = None) -> Dataset:
    """Read a CSV or TSV file. Its header determines the delimiter and the box format; coordinates are pixels."""
    text, root = read_text(path), image_root or path.parent
    with add_error_context(path):
        header = _find_header(text)
        reader = csv.reader(io.StringIO(text), delimiter=header.delimiter, skipinitialspace=True, strict=True)
        numbered_rows = ((reader.line_num, row) for row in islice(reader, header.rows_above + 1, None))
        rows = {
            line: row
            for line, row in numbered_rows
            if any(map(str.strip, row)) and _normalize_header(row) != header.cells  # Joined files repeat their header.
        }
    mode = BoxMode.XYXY_ABS if header.box in _CORNERS else BoxMode.XYWH_ABS
    builder = DatasetBuilder(path, mode, f"{header.box.replace(' ', ', ')} in pixels, as its header says")
    has_decimal_commas = any(_DECIMAL_COMMA.fullmatch(cell.strip()) for row in rows.values() for cell in row)
    records: dict[Path, Record] = {}
    rows_by_column = {line: dict(zip(header.cells, row, strict=False)) for line, row in rows.items()}
    split_column = next((key for key in _SPLIT if key in header.cells), "split")
    splits = group_by_split((rows_by_column[line].get(split_column), line) for line in rows)
    if split and None in splits and len(splits) > 1:
        line = splits[None][0]
        raise LabelError(
            f"{path}, line {line}: {rows_by_column[line].get(split_column, '')!r} is not train, val or test."
        )
    split, lines = select_split(path, splits, split)
    for line in sorted(lines):
        row = rows[line]
        with add_error_context(f"{path}, line {line}"):
            if any(map(str.strip, row[len(header.cells) :])):
                raise ValueError("it has more cells than the header")
            image, name, *cells = ("" if c is None or c >= len(row) else row[c].strip() for c in header.columns)
            *box, width, height = (_parse_decimal(cell, has_decimal_commas) if cell else None for cell in cells)
            if not (image := _unescape_formulas(image)):
                raise ValueError("it names no image")
            file = builder.finder.find(image, [root]) or root / image.replace("\\", "/")
            if file not in records:
                records[file] = builder.add_image(file, width, height)
            if name or any(cells[:4]):  # A row with neither is an image with no objects.
                if None in box:
                    raise ValueError("its box is incomplete")
                if any(
                    _parse_decimal(rows_by_column[line].get(key, "").strip() or "0", has_decimal_commas)
                    for key in _ROTATION
                ):
                    raise ValueError("its box is rotated, and CSV defines no unit or pivot; give the enclosing box")
                builder.add_box(records[file], _unescape_formulas(name), box, **parse_crowd_flags(rows_by_column[line]))
    return replace(builder.finish(sort_classes=True), split=split)


def _find_header(text: str) -> _Header:
    for delimiter in ",;\t|":
        rows = islice(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), _HEADER_ROWS)
        for rows_above, cells in enumerate(map(_normalize_header, rows)):
            image, name, box = (
                next((key for key in keys if set(key.split()) <= set(cells)), None)
                for keys in (_IMAGE, _CLASS, _CORNERS + _SIZES)
            )
            if image and name and box:
                # Beside corners, a plain width and height are the image's.
                prefix = "" if box in _CORNERS and "imagewidth" not in cells else "image"
                keys = [image, name, *box.split(), f"{prefix}width", f"{prefix}height"]
                if duplicates := [key for key in keys if cells.count(key) > 1]:
                    raise ValueError(f"it has two columns called {duplicates[0]}")
                columns = [cells.index(key) if key in cells else None for key in keys]
                return _Header(delimiter, rows_above, cells, box, columns)
    raise ValueError("expected a header such as filename,class,xmin,ymin,xmax,ymax or filename,class,x,y,width,height")


def _normalize_header(row: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.casefold()) for cell in row]


def _unescape_formulas(cell: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", cell)


def _parse_decimal(cell: str, has_decimal_commas: bool) -> float:
    if "," in cell and not has_decimal_commas:
        raise ValueError(f"the comma in {cell!r} could mark decimals or thousands; write it without one")
    return parse_number(cell.replace(",", "."))
