"""`load_data`: images, decoded and split as in a training run."""

from collections.abc import Mapping
from typing import Any

from flaxtune.config.schema import parse_config
from flaxtune.data.dataset import ImageDataset, load
from flaxtune.data.row_cache import Allowance
from flaxtune.data.settings import Budget, Preprocess, Reading, Splitting, parse_size
from flaxtune.data.sources import open_source


def load_data(
    data: Any,
    image_size: int | str | tuple[int, int] = 224,
    *,
    reading: Reading | Mapping[str, Any] | None = None,
    split: Splitting | Mapping[str, Any] | None = None,
    budget: Budget | Mapping[str, float] | None = None,
) -> ImageDataset:
    """Load an image classification data set, for a custom training loop.

    Args:
        data: as for `fine_tune`, like `reading`, `split` and `budget`.
        image_size: the side length in pixels, or the height and the width.

    Returns:
        The data set, with `classes`, `names`, `labels`, `notes`, the indices of its `splits`, and
        `images(indices)`.

    >>> parts = load_data("parts:7", 16)
    >>> len(parts.classes), parts.images(parts.splits["val"]).shape
    (50, (50, 16, 16, 3))
    """
    settings = {"reading": reading, "split": split, "budget": budget}
    config = parse_config(None, {key: value for key, value in settings.items() if value is not None})
    return load(
        open_source(data, config.reading),
        Preprocess(parse_size(image_size)),
        config.split,
        Allowance(config.budget),
    )
