"""Bit depths, outlier pixels, malformed metadata and multi-page files."""

import io
import runpy
import struct
import sys
import warnings

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from once_d2.data.media import images
from once_d2.data.media.images import load_image, load_pages, load_pil_image, read_image_size
from once_d2.errors import ImageError, MultiPageError

from .photos import load_photo

GRAY = load_photo("coins")[:120, :160]
RGB = np.dstack([GRAY, GRAY[::-1], GRAY[:, ::-1]])
LEVELS = [("uint16", 255), ("uint16", 1023), ("uint16", 4095), ("float32", 1), ("float64", 255)]


def scale_samples(pixels, dtype, white):
    samples = pixels * (white / 255)
    return (np.rint(samples) if np.dtype(dtype).kind in "ui" else samples).astype(dtype)


@pytest.mark.parametrize(("dtype", "white"), LEVELS)
@pytest.mark.parametrize("region", [np.s_[5, 5], np.s_[::17, ::19], np.s_[:, 7], np.s_[:6, :6], np.s_[:12]], ids=str)
def test_load_image_saturated_pixels_leave_others_unchanged(dtype, white, region):
    samples, expected = scale_samples(RGB, dtype, white), RGB.copy()
    samples[region], expected[region] = 65535, 255
    assert np.array_equal(load_image(samples), expected)


@pytest.mark.parametrize(("value", "expected"), [(1.6, 255), (1.01, 255), (np.inf, 255), (-3, 0), (np.nan, 0)])
def test_load_image_float_outlier_is_clipped(value, expected):
    samples, pixels = scale_samples(RGB, "float32", 1), RGB.copy()
    samples[5, 5], pixels[5, 5] = value, expected
    assert np.array_equal(load_image(samples), pixels)


def test_load_image_float_highlights_keep_brightness():
    samples = scale_samples(RGB, "float32", 1)
    samples[:40] *= 2
    assert load_image(samples)[40:].mean() > RGB[40:].mean() / 2


def test_load_image_small_bright_objects_keep_levels():
    samples = np.random.default_rng(0).normal(900, 30, (200, 200)).astype("uint16")
    samples[:6, :6], samples[50:56, 50:56] = 257 * 100, 257 * 200
    assert load_image(samples)[[0, 50, 100], [0, 50, 100], 0] == pytest.approx([100, 200, 3.5], abs=1)


DEEP_ENCODERS = {
    "png": imagecodecs.png_encode,
    "jp2": lambda samples: imagecodecs.jpeg2k_encode(samples, reversible=True),
    "ppm": lambda samples: b"P6 160 120 65535\n" + samples.astype(">u2").tobytes(),
    "tif": lambda samples: imagecodecs.tiff_encode(samples, compression="lzw"),
}


@pytest.mark.parametrize("white", [1023, 4095, 65535])
@pytest.mark.parametrize("suffix", DEEP_ENCODERS)
def test_load_image_16_bit_color_keeps_low_byte(tmp_path, suffix, white):
    (path := tmp_path / f"deep.{suffix}").write_bytes(DEEP_ENCODERS[suffix](scale_samples(RGB, "uint16", white)))
    assert np.array_equal(load_image(path), RGB)
    assert read_image_size(path) == GRAY.shape
    with Image.open(path) as opened:
        assert np.array_equal(load_image(opened), RGB)
        assert np.array_equal(load_image(opened), RGB)


@pytest.mark.parametrize("pixels", [RGB, GRAY])
def test_load_image_alpha_is_scaled_separately(pixels):
    samples = np.dstack([scale_samples(pixels, "uint16", 1023), np.full(GRAY.shape, 65535, "uint16")])
    assert np.array_equal(load_image(io.BytesIO(imagecodecs.png_encode(samples))), load_image(pixels))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("is_planar", [False, True])
def test_load_image_float_rgb_tiff_is_decoded_upright(tmp_path, dtype, is_planar):
    samples = np.rot90(scale_samples(RGB, dtype, 1))
    options = {"photometric": "rgb", "extratags": [(274, "H", 1, 6)], "planarconfig": 2 if is_planar else 1}
    tifffile.imwrite(path := tmp_path / "float.tif", np.moveaxis(samples, 2, 0) if is_planar else samples, **options)
    assert np.array_equal(load_image(path), RGB)
    assert read_image_size(path) == GRAY.shape


def test_load_image_multispectral_tiff_error_names_channel_count(tmp_path):
    tifffile.imwrite(tmp_path / "bands.tif", np.ones((9, 9, 6), "uint16"), photometric="minisblack", planarconfig=1)
    with pytest.raises(ImageError, match="bands.tif.*6 MINISBLACK channels"):
        load_image(tmp_path / "bands.tif")


ROTATED = (0x0112, 3, 1, b"\6\0\0\0")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "entries",
    [
        [ROTATED, (0x0128, 2, 3, b"ab\0\0")],
        [ROTATED, (0x011A, 2, 3, b"72\0\0")],
        [ROTATED, (0x8769, 2, 2, b"x\0\0\0")],
        [(0x0112, 2, 2, b"6\0\0\0")],
        [(0x0112, 1, 1, b"\6\0\0\0")],
    ],
)
def test_load_image_mistyped_exif_tags_keep_rotation(tmp_path, suffix, entries):
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)
    Image.fromarray(np.rot90(RGB)).save(path := tmp_path / f"a.{suffix}", exif=exif, quality=100, subsampling=0)
    assert np.abs(load_image(path) - RGB.astype(int)).mean() < 6
    assert read_image_size(path) == GRAY.shape


def test_load_image_heic_is_rotated_once(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    heif = pillow_heif.from_pillow(Image.fromarray(np.rot90(RGB)))
    heif.save(path := tmp_path / "a.heic", exif=exif.tobytes(), quality=70, enc_params={"preset": "ultrafast"})
    assert np.abs(load_image(path) - RGB.astype(int)).mean() < 8
    assert read_image_size(path) == GRAY.shape


def test_load_image_heic_without_extra_names_file_and_extra(tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (16, 16))).save(path := tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"a\.heic.*\[heic\]"):
        load_image(path)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_multi_page_file_loads_as_pages_and_not_as_one_image(tmp_path, suffix):
    first, *others = (Image.new("RGB", (20, 10), (value, 0, 0)) for value in (10, 100, 200))
    first.save(path := tmp_path / f"stack.{suffix}", save_all=True, append_images=others)
    assert [page.getpixel((0, 0))[0] for page in list(load_pages(path))] == [10, 100, 200]
    with pytest.raises(MultiPageError, match="stack.* 3 pages"):
        load_pil_image(path)


def test_load_pil_image_previews_are_not_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(RGB)
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.new("L", (8, 8))])
    assert load_pil_image(tmp_path / "a.tif").size == load_pil_image(tmp_path / "a.jpg").size == (160, 120)


def test_load_image_respects_host_decompression_bomb_filter(monkeypatch):
    with warnings.catch_warnings():
        filters = list(warnings.filters)
        runpy.run_path(images.__file__, {"__package__": images.__package__}, f"{images.__name__}_copy")
        assert warnings.filters == filters
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", GRAY.size - 1)
    with warnings.catch_warnings(action="error"), pytest.raises(ImageError, match="exceeds limit"):
        load_image(io.BytesIO(imagecodecs.png_encode(RGB)))
