"""The canonical form of class names."""

import unicodedata

# Zero-width spaces and byte-order marks come with pasted text and concatenated files. Joiners are part of some scripts.
_INVISIBLE = str.maketrans("", "", "\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{ZERO WIDTH NO-BREAK SPACE}")


def normalize_class_name(name: str) -> str:
    """Return `name` in NFC, with plain spaces and no surrounding whitespace. The result may be empty."""
    characters = (" " if unicodedata.category(each) == "Zs" else each for each in name.translate(_INVISIBLE))
    return unicodedata.normalize("NFC", "".join(characters)).strip()
