import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from once_d2.data.media.images import load_image, load_pil_image
from once_d2.data.transforms.input_mapper import InputMapper
from once_d2.errors import ImageError

from .scenes import make_scene

RGB = make_scene(0)[0]
GRAY = np.tile(np.arange(256, dtype=np.uint8), (8, 1))
# How the stored pixels differ from the upright image, by EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def compute_mean_error(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_load_image_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"rotated{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation](RGB)).save(path, exif=exif)
    assert compute_mean_error(load_image(path), RGB) < 5
    with Image.open(path) as opened:
        assert compute_mean_error(load_image(opened), RGB) < 5
    pil_image = load_pil_image(path)
    assert load_pil_image(pil_image) is pil_image


def test_load_pil_image_clears_metadata_of_files_but_not_of_caller_images(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", comment="private")
    load_pil_image(tmp_path / "a.jpg").save(tmp_path / "b.jpg")
    assert b"private" not in (tmp_path / "b.jpg").read_bytes()
    with Image.open(tmp_path / "a.jpg") as opened:
        assert load_pil_image(opened).info["comment"] == b"private"


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("uint8", 255), ("uint16", 65535), ("uint16", 4095), ("int32", 255), ("float32", 1), ("float32", 255)],
)
def test_load_image_any_bit_depth_is_scaled_without_clipping(tmp_path, dtype, white):
    deep = (GRAY * (white / 255)).astype(dtype)
    Image.fromarray(deep).save(tmp_path / "deep.tif")
    for image in (deep, deep[..., None], np.dstack([deep] * 3), tmp_path / "deep.tif"):
        assert compute_mean_error(load_image(image), np.dstack([GRAY] * 3)) < 1


@pytest.mark.parametrize("mode", ["P", "CMYK", "RGBA", "YCbCr"])
def test_load_image_any_color_mode_converts_to_rgb(mode):
    assert compute_mean_error(load_image(Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE)), RGB) < 6


def test_load_image_transparent_pixels_are_white():
    assert (load_image(np.dstack([RGB, np.zeros(RGB.shape[:2], np.uint8)])) == 255).all()


@pytest.mark.parametrize(
    "image",
    [
        None,
        b"bytes",
        RGB.transpose(2, 0, 1),
        RGB[:0],
        RGB[None],
        RGB - 300.0,
        np.full((4, 4), np.nan),
        np.array([["a"]]),
    ],
)
def test_load_image_invalid_input_raises(image):
    with pytest.raises(ImageError, match="expected"):
        load_image(image)


def test_load_image_truncated_file_error_names_file(tmp_path):
    path = tmp_path / "cut.jpg"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ImageError, match="cut.jpg.*truncated"):
        load_image(path)


@given(st.integers(1, 30000), st.integers(1, 30000))
def test_input_size_is_bounded_whole_number_of_cells(height, width):
    mapper = InputMapper(stride=14, pixels_per_cell=16, min_cells=768, max_cells=1728)
    rows, columns = (side / 14 for side in mapper.compute_input_size(height, width))
    assert rows.is_integer()
    assert columns.is_integer()
    assert 768 / 2 < rows * columns < 1728 * 2
    if 1 / 4 < height / width < 4:
        assert rows / columns == pytest.approx(height / width, rel=0.06)
