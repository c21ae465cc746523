"""Opening image files as pages. Pillow decodes them, except where it would drop sample bits or cannot."""

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, Protocol

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

# A subset of Pillow's formats: it would pass PostScript to an interpreter, whatever the file's suffix.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG2000_SIZ_MARKER, _JPEG2000_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42
_PNG_METADATA_MARKERS = (b"eXIf", b"exif\0", b"XML:com.adobe.xmp")
_MP_ENTRY_TAG = 0xB002


class Page(Protocol):
    def get_size(self) -> tuple[int, int]:
        """The width and height of the result of `decode`, from the header."""

    def get_orientation(self) -> int:
        """The EXIF orientation that is still to be applied to the result of `decode`."""

    def decode(self) -> Image.Image | np.ndarray: ...


@contextmanager
def open_pages(file: IO[bytes]) -> Iterator[Sequence[Page]]:
    """The pages or animation frames, not yet decoded. Thumbnails, masks and gain maps are not pages."""
    file.seek(0)
    signature = file.read(12)
    file.seek(0)
    with ExitStack() as stack:
        if signature.startswith(_TIFF_SIGNATURES):
            yield _list_tiff_pages(file, stack)
            return
        try:
            image = stack.enter_context(Image.open(file, formats=_FORMATS))
        except UnidentifiedImageError:  # AVIF shares some brands with HEIF, so Pillow tries first.
            if signature[4:8] != b"ftyp" or signature[8:] not in _HEIF_BRANDS:
                raise
            image = stack.enter_context(_open_heif(file))
        indices = _list_frame_indices(image)
        yield [PillowPage(image, index, is_shared=len(indices) > 1) for index in indices]


@dataclass(frozen=True)
class PillowPage:
    image: Any
    index: int | None = None  # None is the image's current frame.
    is_shared: bool = False  # Other pages reuse the image's buffer.

    def get_size(self) -> tuple[int, int]:
        return self._seek().size

    def get_orientation(self) -> int:
        image = self._seek()
        if image.format == "TIFF":  # Pillow applies it to the size and to the pixels.
            return 1
        if image.format == "PNG" and image.tile and image.fp and "exif" not in image.info:
            # Pillow decodes the pixels, at 8 bits, to look for metadata after them.
            content = _read_content(image)
            if not any(marker in content for marker in _PNG_METADATA_MARKERS):
                return 1
            image = Image.open(io.BytesIO(content), formats=["PNG"])
        try:
            return _parse_orientation(image.getexif().get(ExifTags.Base.Orientation))
        except (SyntaxError, ValueError, TypeError, struct.error):  # Viewers ignore an unparsable EXIF block too.
            return 1

    def decode(self) -> Image.Image | np.ndarray:
        image = self._seek()
        if (samples := _decode_deep_color(image)) is not None:
            return samples
        image.load()
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 0..255.
            return np.asarray(image)
        return image.copy() if self.is_shared else image

    def _seek(self) -> Any:
        if self.index is not None and self.index != self.image.tell():
            self.image.seek(self.index)
        return self.image


@dataclass(frozen=True)
class _DeepTiffPage:
    """More than 8 bits for each sample."""

    page: Any  # A tifffile.TiffPage.

    def get_size(self) -> tuple[int, int]:
        return self.page.imagewidth, self.page.imagelength

    def get_orientation(self) -> int:
        return _parse_orientation(self.page.tags.valueof(ExifTags.Base.Orientation))

    def decode(self) -> np.ndarray:
        page = self.page
        color_model = getattr(page.photometric, "name", page.photometric)
        has_alpha = tuple(page.extrasamples[:1]) in ((1,), (2,))
        channel_count = page.samplesperpixel
        is_supported = color_model in ("MINISBLACK", "MINISWHITE", "RGB") and page.imagedepth == 1
        if not is_supported or (color_model != "RGB" and channel_count not in (1, 1 + has_alpha, 3)):
            raise ValueError(
                f"expected gray or RGB at {page.bitspersample} bits, got {channel_count} {color_model} channels"
            )
        samples = page.asarray()
        if page.axes == "SYX":
            samples = np.moveaxis(samples, 0, 2)
        if color_model == "MINISWHITE":
            samples = (2**page.bitspersample - 1 if samples.dtype.kind == "u" else samples.max()) - samples
        return _expand_gray_alpha(samples[..., : 3 + has_alpha] if samples.ndim == 3 else samples)


def _open_heif(file: IO[bytes]) -> Any:
    """Open `file` without registering a Pillow plugin, which would affect the whole process."""
    try:
        from pillow_heif import HeifImageFile
    except ModuleNotFoundError as error:
        raise ValueError("HEIC needs pillow-heif. Install the extra with `pip install '.[heic]'`.") from error
    file.seek(0)
    try:
        return HeifImageFile(file)
    except SyntaxError as error:
        raise UnidentifiedImageError from error


def _list_tiff_pages(file: IO[bytes], stack: ExitStack) -> list[Page]:
    import tifffile

    tiff: Any = stack.enter_context(tifffile.TiffFile(file, name="image"))
    directories = [(index, page.aspage()) for index, page in enumerate(tiff.pages)]
    if not directories:
        raise ValueError("it is truncated before its first page")
    full_size = [(index, page) for index, page in directories if not (page.is_reduced or page.is_mask)] or directories
    image = None
    pages: list[Page] = []
    for index, page in full_size:
        if np.max(page.bitspersample) > 8 and page.photometric != tifffile.PHOTOMETRIC.SEPARATED:
            pages.append(_DeepTiffPage(page))
        else:
            image = image or stack.enter_context(Image.open(file, formats=["TIFF"]))
            pages.append(PillowPage(image, index, is_shared=len(full_size) > 1))
    return pages


def _list_frame_indices(image: Any) -> Sequence[int]:
    if image.format == "MPO":
        types = [entry["Attribute"]["MPType"] for entry in image.mpinfo[_MP_ENTRY_TAG]]
        return [index for index, name in enumerate(types) if index == 0 or name.startswith("Multi-Frame")]
    return range(getattr(image, "n_frames", 1))


def _decode_deep_color(image: Any) -> np.ndarray | None:
    """The samples of a file that Pillow would reduce to their high bytes. None for others, and once it is loaded."""
    if image.mode not in ("RGB", "RGBA", "LA") or not getattr(image, "tile", None) or image.fp is None:
        return None
    decoder_name, _, offset, arguments = image.tile[0]
    if image.format == "PNG" and ";16" in arguments and not image.is_animated:
        from imagecodecs import png_decode

        return _expand_gray_alpha(png_decode(_read_content(image)))
    if image.format == "PPM" and decoder_name == "ppm" and arguments[-1] == 65535:
        shape = (image.height, image.width, 3)
        return np.frombuffer(_read_content(image), ">u2", np.prod(shape), offset).reshape(shape)
    if image.format == "JPEG2000":
        content = _read_content(image)
        if content[content.index(_JPEG2000_SIZ_MARKER) + _JPEG2000_DEPTH_OFFSET] + 1 == 16:
            from imagecodecs import jpeg2k_decode

            return _expand_gray_alpha(jpeg2k_decode(content))
    if image.format == "TIFF" and image.mode != "LA" and max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [8])) > 8:
        import tifffile  # Only a caller's own PIL image gets here.

        with tifffile.TiffFile(io.BytesIO(_read_content(image))) as tiff:
            page = _DeepTiffPage(tiff.pages[image.tell()])
            return page.decode() if page.get_orientation() == 1 else None
    return None


def _read_content(image: Any) -> bytes:
    position = image.fp.tell()
    image.fp.seek(0)
    content = image.fp.read()
    image.fp.seek(position)
    return content


def _expand_gray_alpha(samples: np.ndarray) -> np.ndarray:
    return samples[..., [0, 0, 0, 1]] if samples.shape[2:] == (2,) else samples


def _parse_orientation(value: Any) -> int:
    """The tag should be one SHORT, but is also written as text, a byte, a rational or a list."""
    try:
        orientation = int(value[0] if isinstance(value, tuple | bytes | str) else value)
    except (IndexError, TypeError, ValueError, ArithmeticError):
        return 1
    return orientation if 1 <= orientation <= 8 else 1
