"""The photographs in data/, which its README.md credits."""

from pathlib import Path

import numpy as np
from PIL import Image

from once_d2_cli.commands.demo import IMAGE_PATH

_PATHS = {path.stem: path for path in (IMAGE_PATH, *Path(__file__).with_name("data").iterdir())}


def load_photo(name):
    """Return uint8 [H, W] or [H, W, 3], as the file stores it."""
    return np.array(Image.open(_PATHS[name]))
