"""The data settings. They hold only serializable values and need no NumPy, so a config imports quickly."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from flaxtune.errors import InputError

MAX_SIZE = 4096
Size = int | tuple[int, int]  # the side of a square, or a height and a width


def get_height_width(size: Size) -> tuple[int, int]:
    """Return `size` as a height and a width."""
    return (size, size) if isinstance(size, int) else size


def parse_size(size: int | str | Sequence[int]) -> Size:
    """Return an image size in canonical form: an integer if it is square, or else (height, width).

    >>> parse_size("128x256"), parse_size([64, 64]), parse_size("32")
    ((128, 256), 64, 32)
    """
    match = re.fullmatch(r"[(\[]?(\d+)(?:\s*[x,]\s*(\d+))?[)\]]?", str(size).lower())
    if not match:
        raise InputError(
            f"The image size is {size!r}; it must be an integer, or HEIGHTxWIDTH such as 128x256."
        )
    height = int(match[1])
    width = int(match[2] or match[1])
    return height if height == width else (height, width)


def format_size(size: Size) -> str:
    """Return `size` as text, such as "224" or "128x256"."""
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


def _check_setting(is_valid: bool, name: str, value: object, expected: str) -> None:
    """Raise an InputError that describes the `expected` values of the setting `name`, unless `is_valid`."""
    if not is_valid:
        raise InputError(f"{name} is {value!r}; it must be {expected}.")


@dataclass(frozen=True)
class Reading:
    """How the examples, labels, splits and groups of a data source are read.

    Attributes:
        image_column: the table column that holds the image paths.
        label_column: the table column that holds the labels.
        split_column: the table column that holds the splits, or None to ignore it.
        group_column: the table column that names the groups, or None to ignore it. The examples of a
            group share a split.
        group_pattern: a regular expression that extracts the group from a file name: its first capture
            group, or else the whole match.
        image_root: the directory to which a table's paths are relative. The default is the table's.
        decimal_mark: "point" or "comma". By default it is inferred from the table's numbers.
        tfds_train: the TFDS split or slice to train on, such as "train[:80%]".
        tfds_val: the TFDS split or slice to validate on.
        tfds_test: the TFDS split or slice to test on.
        text_column: the table column that holds the texts. If it is set, the examples are texts. For a
            text model, the default is "text".
        encoding: the encoding of delimited text, JSON Lines and .txt files.
        columns: the column names of a table without a header, as a list or as "a,b".
        allow_outliers: whether to train even if a regression target is an isolated outlier.

    >>> Reading(image_column="file", group_column="patient").label_column
    'label'
    """

    image_column: str = "image"
    label_column: str = "label"
    split_column: str | None = "split"
    group_column: str | None = "group"
    group_pattern: str | None = None
    image_root: str | None = None
    decimal_mark: Literal["point", "comma"] | None = None
    tfds_train: str | None = None
    tfds_val: str | None = None
    tfds_test: str | None = None
    text_column: str | None = None
    encoding: str = "utf-8"
    columns: tuple[str, ...] | str | None = None
    allow_outliers: bool = False

    def __post_init__(self) -> None:
        if self.columns is not None:
            names = self.columns.split(",") if isinstance(self.columns, str) else self.columns
            object.__setattr__(self, "columns", tuple(name.strip() for name in names))
            _check_setting(
                any(names), "columns", self.columns, "the name of each column, such as [label, text]"
            )
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            _check_setting(
                False, "encoding", self.encoding, "a text encoding, such as cp1252, latin-1 or utf-16"
            )
        try:
            re.compile(self.group_pattern or "")
        except re.error as error:
            raise InputError(f"group_pattern {self.group_pattern!r} is not a valid regex: {error}.") from None


@dataclass(frozen=True)
class CellReading(Reading):
    """A `Reading` that leaves a table's target cells unparsed, for the task to parse."""

    target_columns: tuple[str, ...] | None = None  # by default the label column, or else all binary columns


@dataclass(frozen=True)
class Splitting:
    """How examples without a predefined split are assigned to train, val and test.

    Attributes:
        val: the fraction of the examples for validation.
        test: the fraction of the examples for testing.
        stratify: "exact" matches the fractions within each class, "stable" preserves each example's split
            when data is added, and "auto" is "stable" for classification and "exact" for other tasks.
        folds: the number of folds, for k-fold cross-validation.
        fold: the index of the validation fold.
        per_class: the maximum number of training examples per class, for few-shot training.
        file: the path of a splits.csv whose splits are reused.

    >>> Splitting(val=0.2).test
    0.15
    """

    val: float = 0.15
    test: float = 0.15
    stratify: Literal["auto", "stable", "exact"] = "auto"
    folds: int | None = None
    fold: int = 0
    per_class: int | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        _check_setting(0 < self.val < 1, "val", self.val, "a fraction above 0 and below 1, such as 0.15")
        _check_setting(
            0 <= self.test < 1 - self.val, "test", self.test, "at least 0, with val + test below 1"
        )
        _check_setting(
            self.stratify in ("auto", "stable", "exact"), "stratify", self.stratify, "auto, stable or exact"
        )
        _check_setting(self.folds is None or 2 <= self.folds <= 100, "folds", self.folds, "from 2 to 100")
        _check_setting(
            0 <= self.fold < (self.folds or 1), "fold", self.fold, "from 0 to folds - 1, with folds set"
        )
        _check_setting(
            self.per_class is None or self.per_class >= 1, "per_class", self.per_class, "at least 1"
        )


@dataclass(frozen=True)
class Preprocess:
    """How an image is converted to 8-bit RGB of a fixed size, as by timm's evaluation transform.

    Attributes:
        size: the output size: the side of a square, or a height and a width.
        interpolation: the resampling filter.
        crop_mode: "squash" resizes without preserving the aspect ratio, and "center" preserves it.
        crop_pct: the size of the center crop, as a fraction of the resized image.
        value_range: the pixel values that map to black and white in a high-bit-depth image.
        peak_range: the lowest and the highest maximum among the training images. It is used to detect
            images on another scale.
        accepts_8_bit: whether 8-bit images are on the scale of the training images.
        full_color_depth: whether all bits of 16-bit color are read, rather than only the upper 8.
    """

    size: Size
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    crop_mode: Literal["squash", "center"] = "squash"
    crop_pct: float = 1.0
    value_range: tuple[float, float] | None = None
    peak_range: tuple[float, float] | None = None
    accepts_8_bit: bool = True
    full_color_depth: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", parse_size(self.size))
        is_valid_size = all(1 <= side <= MAX_SIZE for side in get_height_width(self.size))
        _check_setting(is_valid_size, "The image size", self.size, f"from 1 to {MAX_SIZE}")
        is_supported = self.interpolation in ("bilinear", "bicubic")
        _check_setting(is_supported, "interpolation", self.interpolation, "'bilinear' or 'bicubic'")
        _check_setting(
            self.crop_mode in ("squash", "center"), "crop_mode", self.crop_mode, "'squash' or 'center'"
        )
        _check_setting(0.25 <= self.crop_pct <= 1, "crop_pct", self.crop_pct, "from 0.25 to 1")
        if (bounds := self.value_range) is not None:
            is_increasing = len(bounds) == 2 and 0 < bounds[1] - bounds[0] < float("inf")
            _check_setting(is_increasing, "value_range", bounds, "two increasing numbers, such as [0, 4095]")
            object.__setattr__(self, "value_range", (float(bounds[0]), float(bounds[1])))  # JSON gives a list
        object.__setattr__(self, "peak_range", self.peak_range and tuple(self.peak_range))


@dataclass(frozen=True)
class Augment:
    """The random augmentation of training images.

    Attributes:
        flip: whether to flip images horizontally.
        flip_vertical: whether to flip images vertically.
        crop: the minimum area of a random crop, as a fraction of the image. 1 disables cropping.
        turns: whether to rotate images by multiples of 90 degrees.
        colour: the maximum relative change of brightness, contrast and saturation.
        views: the number of augmented views of each image, or None for a new view in every epoch.

    >>> Augment(flip=True, crop=0.6).views
    2
    """

    flip: bool = False
    flip_vertical: bool = False
    crop: float = 1.0
    turns: bool = False
    colour: float = 0.0
    views: int | None = 2

    def __post_init__(self) -> None:
        _check_setting(0 < self.crop <= 1, "crop", self.crop, "above 0 and at most 1; 1 disables cropping")
        _check_setting(0 <= self.colour <= 1, "colour", self.colour, "from 0 to 1")
        _check_setting(
            self.views is None or self.views >= 1, "views", self.views, "at least 1, or null for no limit"
        )

    @property
    def distinct_views(self) -> int | None:
        """The value of `views`, or 1 if every augmentation is disabled."""
        is_enabled = self.flip or self.flip_vertical or self.crop < 1 or self.turns or self.colour
        return self.views if is_enabled else 1


@dataclass(frozen=True)
class Budget:
    """The combined size limit of the caches of decoded examples and features, in units of 10^9 bytes.

    Attributes:
        memory_gb: the maximum size in memory.
        disk_gb: the maximum size of temporary files.

    >>> Budget(memory_gb=8).disk_gb
    20.0
    """

    memory_gb: float = 1.0
    disk_gb: float = 20.0

    def __post_init__(self) -> None:
        _check_setting(
            0 <= self.memory_gb < float("inf"), "memory_gb", self.memory_gb, "finite and at least 0"
        )
        _check_setting(0 <= self.disk_gb < float("inf"), "disk_gb", self.disk_gb, "finite and at least 0")
