"""Scaling integer and float samples to 8 bits. Cameras store 10 to 14 bits in 16, so values decide, not the dtype."""

import numpy as np
from PIL import Image

_SENSOR_LEVELS = tuple(2**depth - 1 for depth in (8, 10, 12, 14, 16))
_OUTLIER_FRACTION = 0.01
_SATURATED_FRACTION = 0.25  # Of pixels at one fill value, such as the 65535 of a mask or an overlay.
_OVERSHOOT = 0.1  # Of the white level: how far resampling and noise take float samples out of range.
_MAX_UNIT_HIGHLIGHT = 32  # Up to this, floats are a 0..1 image with highlights. As 0..255 they would be nearly black.
_NEARLY_BLACK_RATIO = 8
_SAMPLE_COUNT = 1_000_000


def scale_to_uint8(array: np.ndarray) -> np.ndarray:
    """[H, W], [H, W, 3] or [H, W, 4]. Outliers are clipped, and alpha is scaled by its own white level."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "buif":
        raise ValueError(f"expected numbers, got {array.dtype}")
    if array.ndim == 3 and array.shape[2] == 4:
        return np.dstack([scale_to_uint8(array[..., :3]), scale_to_uint8(array[..., 3])])
    with np.errstate(over="ignore"):
        samples = array.astype(np.float32)
    nan_count = np.count_nonzero(np.isnan(samples))
    np.nan_to_num(samples, copy=False)
    white_level = _find_white_level(samples.max(2) if samples.ndim == 3 else samples, array.dtype.kind in "bf")
    invalid_count = nan_count + np.count_nonzero(samples < -_OVERSHOOT * white_level)
    if white_level > _SENSOR_LEVELS[-1] or invalid_count > _OUTLIER_FRACTION * samples.size:
        raise ValueError(f"expected pixel values from 0 to {_SENSOR_LEVELS[-1]}, got {array.min()} to {array.max()}")
    samples.clip(0, white_level, out=samples)
    samples *= 255 / white_level
    return np.rint(samples, out=samples).astype(np.uint8)


def _find_white_level(brightness: np.ndarray, is_float: bool) -> float:
    """The lowest sensor level that covers `brightness` [H, W], apart from sensor defects and fill values."""
    step = (brightness.size // _SAMPLE_COUNT) | 1
    samples = brightness.ravel()[::step]
    level = _round_up_to_level(max(_compute_upper_quantile(samples), _compute_block_maximum(brightness)), is_float)

    unsaturated = samples[samples < samples.max()]
    if unsaturated.size < (1 - _SATURATED_FRACTION) * samples.size:
        return level
    # A bright region counts as a defect only if it would turn an otherwise complete image nearly black.
    lower_level = _round_up_to_level(_compute_upper_quantile(unsaturated), is_float)
    if level >= _NEARLY_BLACK_RATIO * lower_level:
        content = np.where(brightness > lower_level, np.median(unsaturated), brightness.clip(0))
        if _compute_contrast(content) >= lower_level / _NEARLY_BLACK_RATIO:
            return lower_level
    return level


def _round_up_to_level(value: float, is_float: bool) -> float:
    if is_float and value <= _MAX_UNIT_HIGHLIGHT:
        return max(value, 1)
    return next((level for level in _SENSOR_LEVELS if value <= level * (1 + is_float * _OVERSHOOT)), value)


def _compute_upper_quantile(samples: np.ndarray) -> float:
    return float(np.quantile(samples, 1 - _OUTLIER_FRACTION, method="lower"))


def _compute_block_maximum(brightness: np.ndarray) -> float:
    """The highest value that a whole 3x3 block reaches. Hot pixels, rows and columns fill no such block."""
    if min(brightness.shape) < 3:
        return float(brightness.max())
    rows = np.minimum(np.minimum(brightness[:-2], brightness[1:-1]), brightness[2:])
    return float(np.minimum(np.minimum(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:]).max())


def _compute_contrast(brightness: np.ndarray) -> float:
    """The spread of the means of a 16x16 grid's cells, in which noise averages out."""
    means = np.asarray(Image.fromarray(brightness).resize((16, 16), Image.Resampling.BOX))
    return float(np.ptp(np.quantile(means, [0.05, 0.95])))
