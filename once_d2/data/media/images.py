"""The image reader: converts a path, file object, PIL image, array or tensor to upright 8-bit RGB."""

import io
import math
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from once_d2 import limits
from once_d2.errors import ImageError, MultiPageError

from .bit_depth import scale_to_uint8
from .decoders import Page, PillowPage, open_pages
from .file_types import CAMERA_RAW_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

ImageLike = str | os.PathLike | io.BytesIO | Image.Image | np.ndarray | torch.Tensor

_TRANSPOSITIONS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What decoders raise for a malformed file.
_DECODER_ERRORS = (
    *(OSError, ValueError, SyntaxError, RuntimeError, EOFError, TypeError, LookupError, ArithmeticError),
    *(struct.error, zlib.error, Image.DecompressionBombWarning),
)


def describe_image(image: ImageLike | IO[bytes]) -> str:
    """Return the name of `image` for error messages."""
    return os.fspath(image) if isinstance(image, str | os.PathLike) else "the image"


def load_pil_image(image: ImageLike) -> Image.Image:
    """Return RGB with the EXIF orientation applied and transparency composited over white. Copies only if needed.

    Raises:
        MultiPageError: for a file with several pages or frames, which `load_pages` reads.
    """
    with _open_image(image) as pages:
        if len(pages) == 1:
            return _decode_page(pages[0], image)
    raise MultiPageError(
        f"Cannot read {describe_image(image)} as one image: it has {len(pages)} pages or frames. "
        "`once detect` searches them all. In Python, pass each frame of PIL.ImageSequence.Iterator."
    )


def load_pages(image: ImageLike) -> Iterator[Image.Image]:
    """`load_pil_image` for each page or frame."""
    with _open_image(image) as pages:
        for page in pages:
            yield _decode_page(page, image)


def load_first_page(image: ImageLike) -> Image.Image:
    """The page that labeling tools show, and that boxes therefore refer to."""
    with _open_image(image) as pages:
        return _decode_page(pages[0], image)


def load_image(image: ImageLike) -> np.ndarray:
    """`load_first_page` as uint8 [H, W, 3]. Converting a large image briefly takes nearly three times its memory."""
    return np.asarray(load_first_page(image))


def copy_mutable_image(image: ImageLike) -> ImageLike:
    """Copy `image` if it can change before it is read: a camera may refill an array, and an animated image may seek."""
    if isinstance(image, torch.Tensor):
        return image.detach().clone()
    if isinstance(image, np.ndarray) or (isinstance(image, Image.Image) and getattr(image, "is_animated", False)):
        return image.copy()
    return image


def read_image_size(path: str | os.PathLike) -> tuple[int, int]:
    """Return the first page's upright height and width, from the header."""
    with _open_image(path) as pages:
        width, height = _check_size(pages[0])
        return (width, height) if pages[0].get_orientation() >= 5 else (height, width)


def count_pixels(image: ImageLike | IO[bytes]) -> int:
    """Of the first page, without decoding it. 0 if the header is unreadable, which loading the image will report."""
    try:
        with _open_image(image) as pages:
            return math.prod(pages[0].get_size())
    except ImageError:
        return 0


@contextmanager
def _open_image(image: ImageLike | IO[bytes]) -> Iterator[Sequence[Page]]:
    """Its pages, not yet decoded. An exception in the block is reported as this image's."""
    name = describe_image(image)
    suffix = Path(name).suffix.lower()
    try:
        with ExitStack() as stack:
            if suffix in CAMERA_RAW_SUFFIXES:
                raise UnidentifiedImageError
            if isinstance(image, str | os.PathLike):
                limits.check_file_size(image)
                yield stack.enter_context(open_pages(stack.enter_context(open(image, "rb"))))
            elif isinstance(image, io.IOBase):
                yield stack.enter_context(open_pages(cast(IO[bytes], image)))
            elif isinstance(image, Image.Image):
                yield [PillowPage(image)]
            elif isinstance(image, np.ndarray | torch.Tensor):
                array = _convert_tensor(image) if isinstance(image, torch.Tensor) else image
                limits.check_limit("its number of pixels", math.prod(array.shape[:2]), limits.IMAGE_PIXELS)
                yield [PillowPage(_convert_array(array))]
            else:
                raise ValueError(f"expected a path, a PIL image, or an RGB array or tensor, got {type(image).__name__}")
    except Image.DecompressionBombError as error:
        raise ImageError(f"{name} is over the limit of {limits.IMAGE_PIXELS:,} pixels.") from error
    except UnidentifiedImageError as error:
        if suffix in UNSUPPORTED_IMAGE_SUFFIXES:
            raise ImageError(f"Cannot read {name}: {suffix} is not supported. Convert it to PNG or JPEG.") from error
        raise ImageError(f"Cannot read {name}: it is damaged, or is not an image.") from error
    except _DECODER_ERRORS as error:
        raise ImageError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _check_size(page: Page) -> tuple[int, int]:
    width, height = page.get_size()
    if not width * height:
        raise ValueError("it has no pixels")
    limits.check_limit("its number of pixels", width * height, limits.IMAGE_PIXELS)
    return width, height


def _decode_page(page: Page, source: ImageLike) -> Image.Image:
    _check_size(page)
    decoded = page.decode()
    pil_image = _convert_array(decoded) if isinstance(decoded, np.ndarray) else decoded
    # Not ImageOps.exif_transpose, which serializes the other tags again and fails on a mistyped one.
    if (orientation := page.get_orientation()) != 1:
        pil_image = pil_image.transpose(_TRANSPOSITIONS[orientation])
    if pil_image.has_transparency_data:
        pil_image = Image.alpha_composite(Image.new("RGBA", pil_image.size, "white"), pil_image.convert("RGBA"))
    if pil_image.mode != "RGB":
        pil_image = pil_image.convert("RGB")
    if pil_image is not source:
        pil_image.info.clear()  # Pillow would save some of a file's metadata with images made from it.
    return pil_image


def _convert_tensor(tensor: torch.Tensor) -> np.ndarray:
    """[C, H, W] or [1, C, H, W], as torchvision has it, to [H, W, C]. Any other shape stays as it is."""
    if tensor.ndim == 4 and len(tensor) == 1:
        tensor = tensor[0]
    if tensor.ndim == 3 and len(tensor) in (1, 3, 4):
        tensor = tensor.permute(1, 2, 0)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(f"expected shape [H, W], [H, W, 3] or [H, W, 4], got {list(array.shape)}")
    return Image.fromarray(scale_to_uint8(array))
