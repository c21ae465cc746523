"""Choosing a font that has the characters of users' text."""

from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

_DEFAULT_FONT_PATH = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_load_font = lru_cache(16)(ImageFont.truetype)


def select_font(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """The text to draw, and its font. Characters that no installed font has are replaced by escapes."""
    missing = frozenset(each for each in text if ord(each) not in _read_code_points(_DEFAULT_FONT_PATH))
    if font_path := _find_font(missing) if missing else _DEFAULT_FONT_PATH:
        return text, _load_font(font_path, size)
    escaped = "".join(each.encode("unicode_escape").decode() if each in missing else each for each in text)
    return escaped, _load_font(_DEFAULT_FONT_PATH, size)


@lru_cache(1000)
def _find_font(characters: frozenset[str]) -> str | None:
    from matplotlib.font_manager import findSystemFonts  # Slow to import, and seldom needed.

    required = {ord(character) for character in {*characters, "0"}}
    return next((path for path in sorted(findSystemFonts()) if required <= _read_code_points(path)), None)


@cache
def _read_code_points(font_path: str) -> frozenset[int]:
    try:
        return frozenset(code for code in FT2Font(font_path).get_charmap() if chr(code).isprintable())
    except (OSError, RuntimeError):  # Such as a bitmap font.
        return frozenset()
