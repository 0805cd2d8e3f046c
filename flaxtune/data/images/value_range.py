"""The value range of high-bit-depth images: the pixel values that map to black and to white.

"High-bit-depth" covers every dtype other than 8-bit integers, including floating point.

A parent run is the earlier run whose weights this run starts from.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flaxtune.data.settings import Preprocess
from flaxtune.errors import InputError

ValueRange = tuple[float, float]

STANDARD_WHITE_LEVELS = (1.0, 255.0, 65535.0)
MAX_OUTLIER_FRACTION = 0.1  # of a dataset's images, which may be far brighter, or darker, than the rest
NEAR_BLACK_FRACTION = 1 / 16  # of a value range


def compute_pixel_range(values: np.ndarray) -> ValueRange:
    """Return the minimum and maximum of an image, ignoring hot or dead pixels and lines.

    Only a level that a whole window of 2 x 2 pixels reaches is counted.

    >>> compute_pixel_range(np.array([[7, 7, 9, 9], [7, 7, 9, 9], [0, 8, 8, 65535]]))
    (7.0, 9.0)
    """
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        values = np.where(np.isfinite(values), values, np.nan)
        if np.isnan(values).all():
            raise InputError("it holds no finite value")
    low = np.fmin.reduce(_reduce_2x2_windows(np.fmax, values), axis=None)
    high = np.fmax.reduce(_reduce_2x2_windows(np.fmin, values), axis=None)
    if low >= high:  # the image has no feature as large as a window
        low = np.nanmin(values)
        high = np.nanmax(values)
    return float(low), float(high)


def merge_value_ranges(image_ranges: Sequence[ValueRange]) -> ValueRange:
    """Return the range that covers `image_ranges`, except for a few outliers far outside the others."""
    lows, highs = np.sort(np.array(image_ranges), axis=0).T
    outlier_count = int(MAX_OUTLIER_FRACTION * len(image_ranges))
    trimmed_low = lows[outlier_count]
    trimmed_high = highs[-1 - outlier_count]
    margin = trimmed_high - trimmed_low or np.inf
    low = lows[lows >= trimmed_low - margin].min()
    high = highs[highs <= trimmed_high + margin].max()
    return float(low), float(high)


def choose_value_range(observed_range: ValueRange, min_coverage: float = 0.25) -> ValueRange:
    """Return a standard range that contains `observed_range`, or else `observed_range` itself.

    A standard range qualifies only if the observed values span at least `min_coverage` of it.

    >>> choose_value_range((0.1, 0.8)), choose_value_range((7000, 7500))
    ((0.0, 1.0), (7000, 7500))
    """
    low, high = observed_range
    for white in STANDARD_WHITE_LEVELS:
        if low >= 0 and high <= white and high - low >= min_coverage * white:
            return 0.0, white
    return low, high if high > low else low + 1


def fit_value_range(
    preprocess: Preprocess,
    image_ranges: Sequence[ValueRange | None],
    parent_preprocess: Preprocess | None,
    has_missing_classes: bool,
) -> Preprocess:
    """Return `preprocess` with a value range for the training images.

    The user's range takes precedence, then the parent run's if it is suitable, then one fitted to the images.

    Args:
        preprocess: the preprocessing, with the user's `value_range` if there is one.
        image_ranges: the minimum and maximum of each training image, or None for an 8-bit image.
        parent_preprocess: the preprocessing of the parent run, if there is one.
        has_missing_classes: whether the data lacks classes of the parent run, and so need not span its range.
    """
    high_bit_depth_ranges = [image_range for image_range in image_ranges if image_range]
    observed_range = merge_value_ranges(high_bit_depth_ranges)
    peaks = [high for _, high in high_bit_depth_ranges]
    value_range = preprocess.value_range or choose_value_range(observed_range)
    has_8_bit_images = None in image_ranges
    if parent_preprocess and parent_preprocess.value_range and not preprocess.value_range:
        if has_missing_classes:
            is_suitable = not describe_range_mismatch(high_bit_depth_ranges, parent_preprocess)
        else:
            is_suitable = _has_sufficient_overlap(observed_range, parent_preprocess.value_range)
        if is_suitable:
            value_range = parent_preprocess.value_range
            has_8_bit_images = has_8_bit_images or parent_preprocess.accepts_8_bit
            peaks += parent_preprocess.peak_range or ()
    return replace(
        preprocess,
        value_range=value_range,
        peak_range=(min(peaks), max(peaks)),
        accepts_8_bit=has_8_bit_images or is_standard_range(value_range),
    )


def is_standard_range(value_range: ValueRange) -> bool:
    """Return whether `value_range` is from 0 to one of the `STANDARD_WHITE_LEVELS`."""
    return value_range[0] == 0 and value_range[1] in STANDARD_WHITE_LEVELS


def _has_sufficient_overlap(observed_range: ValueRange, parent_range: ValueRange) -> bool:
    """Return whether the values lie mostly within `parent_range`, and span enough of it to train on."""
    low, high = observed_range
    black, white = parent_range
    overlap = min(high, white) - max(low, black)
    return overlap >= 0.75 * (high - low) and overlap >= 0.15 * (white - black)


def describe_range_mismatch(image_ranges: Sequence[ValueRange | None], preprocess: Preprocess) -> str | None:
    """Return why images are on another scale than a model's training images, or None if they are not.

    Args:
        image_ranges: the minimum and maximum of each image, or None for an 8-bit image.
        preprocess: the fitted preprocessing of the model.
    """
    if preprocess.value_range is None:
        return None
    black, white = preprocess.value_range
    expectation = f"the model reads {black:g} as black and {white:g} as white"
    if None in image_ranges and not preprocess.accepts_8_bit:
        return f"they are 8-bit, but {expectation}, and was trained on no 8-bit image"
    high_bit_depth_ranges = [image_range for image_range in image_ranges if image_range]
    if not high_bit_depth_ranges:
        return None
    low, high = merge_value_ranges(high_bit_depth_ranges)
    range_width = white - black
    min_peak, max_peak = preprocess.peak_range or (black + range_width / 64, white)
    is_too_dark = high - black < min(NEAR_BLACK_FRACTION * range_width, (min_peak - black) / 2)
    is_too_bright = high - black > 1.5 * (max(white, max_peak) - black)
    if low < high and (is_too_dark or is_too_bright or low < black - range_width / 2):
        return f"their values range from {low:g} to {high:g}, but {expectation}"
    return None


def get_dtype_range(values: np.ndarray) -> ValueRange:
    """Return the conventional range of the dtype of `values`, for a model trained on 8-bit images.

    Raises:
        InputError: if the values exceed that range, or use only the low bits of a 16-bit dtype.
    """
    white = 1 if values.dtype.kind == "f" else 65535 if values.dtype.itemsize == 2 else 255
    low, high = compute_pixel_range(values)
    tolerance = white / 100  # resampling overshoots slightly
    uses_only_low_bits = white == 65535 and 0 < high < NEAR_BLACK_FRACTION * white
    if low < -tolerance or high > white + tolerance or uses_only_low_bits:
        raise InputError(
            f"its values range from {low:g} to {high:g}, which does not fit 0 to {white}, and no value_range "
            "defines black and white; convert it to 8 bits"
        )
    return 0, white


def quantize_to_uint8(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Map `value_range` linearly to 0..255, clipping values outside it. NaN becomes 0."""
    black, white = value_range
    scaled_values = (values.astype(np.float64) - black) * (255 / (white - black))
    return np.nan_to_num(scaled_values.clip(0, 255)).round().astype(np.uint8)


def _reduce_2x2_windows(reduce_pair: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Reduce each sliding window of 2 x 2 pixels with the binary ufunc `reduce_pair`."""
    if min(values.shape[:2]) < 2:
        return values
    reduced_rows = reduce_pair(values[:-1], values[1:])
    return reduce_pair(reduced_rows[:, :-1], reduced_rows[:, 1:])
