"""The names that tools give to splits."""

import re

SPLITS = ("train", "val", "test", "trainval")

_ALIASES = {"training": "train", "valid": "val", "validation": "val", "validate": "val", "testing": "test"}
_ALIASES |= {"eval": "val", "evaluation": "val", "dev": "val"}
_AFFIX = r"(?:obj|instances|annotations?|labels?|images?|imgs?|data|dataset|set|split|list|xmls?)"
_NAME = re.compile(rf"(?:{_AFFIX}[-_ .]?)?([a-z]+?)[-_ ]?(?:\d{{4}})?(?:[-_ .]?{_AFFIX})?")


def parse_split_name(name: str) -> str | None:
    """Return the member of SPLITS that a name such as Valid, train2017 or obj_test_data denotes, if any."""
    match = _NAME.fullmatch(name.strip().lower().replace("train_val", "trainval"))
    split = _ALIASES.get(match[1], match[1]) if match else None
    return split if split in SPLITS else None
