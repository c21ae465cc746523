"""What bad input raises. Each message names the input and the cause."""


class ImageError(OSError):
    """An image is missing or cannot be decoded."""


class MultiPageError(ImageError):
    """A file has several pages or frames where one image is expected."""


class LabelError(ValueError):
    """Boxes, class names or a label file cannot be used."""


class ClassFileError(ValueError):
    """A class file is damaged, too new, made for other features, or clashes with known classes."""


class ModelError(ValueError):
    """A model cannot be found, or its config and weights do not fit."""


class LimitError(ValueError):
    """An input is larger than `once_d2.limits` allows."""
