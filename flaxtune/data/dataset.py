"""Loading an image dataset: decoding, validating and splitting the examples of a source."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from flaxtune.data.example import Source
from flaxtune.data.images.loader import ScannedImages, scan_images
from flaxtune.data.images.value_range import fit_value_range
from flaxtune.data.labels import check_trainable
from flaxtune.data.row_cache import Allowance
from flaxtune.data.scan import ProgressCallback
from flaxtune.data.settings import Preprocess, Splitting
from flaxtune.data.splitting.split import Dataset, SplitsFiles, split_examples


@dataclass(frozen=True, eq=False)
class ImageDataset(Dataset):
    """A dataset of images. It inherits `classes`, `names`, `labels`, `notes` and `splits` from `Dataset`."""

    scan: ScannedImages = field(repr=False)

    @property
    def preprocess(self) -> Preprocess:
        """The preprocessing of the images, including their fitted value range."""
        return self.scan.preprocess

    def images(self, indices: ArrayLike) -> np.ndarray:
        """Return the preprocessed images at `indices`, as a uint8 array of shape [n, height, width, 3]."""
        return self.get_batch(indices)


def load(
    source: Source,
    preprocess: Preprocess,
    splitting: Splitting,
    allowance: Allowance,
    progress: ProgressCallback | None = None,
    earlier_runs: SplitsFiles = (),
) -> ImageDataset:
    """Decode, validate and split an image classification dataset.

    Args:
        source: the examples, from `open_source`.
        preprocess: how the images are resized and cropped.
        splitting: how examples without a predefined split are assigned to one.
        allowance: the byte budget for caching decoded images.
        progress: called with the number of decoded images and their total.
        earlier_runs: the splits.csv files of parent runs, whose examples keep their splits.
    """
    check_trainable(source)
    scan = scan_images(source.examples, preprocess, allowance, len(source.examples), progress)
    return fit_dataset_value_range(split_examples(source, scan, splitting, earlier_runs))


def fit_dataset_value_range(dataset: Dataset, parent_preprocess: Preprocess | None = None) -> ImageDataset:
    """Return `dataset` with the value range of its high-bit-depth images fitted to the training split.

    `parent_preprocess` is the preprocessing of the initial model, whose range is reused if it is suitable.
    """
    scan = dataset.scan
    assert isinstance(scan, ScannedImages)
    notes = list(dataset.notes)
    preprocess = scan.preprocess
    if high_bit_depth_count := sum(image_range is not None for image_range in scan.value_ranges):
        train_ranges = [scan.value_ranges[row.scan_index] for row in dataset.rows if row.split == "train"]
        has_missing_classes = len(dataset.classes) > len(dataset.source.classes)
        image_ranges = train_ranges if any(train_ranges) else scan.value_ranges
        preprocess = fit_value_range(preprocess, image_ranges, parent_preprocess, has_missing_classes)
        black, white = preprocess.value_range or (0, 255)
        notes.append(
            f"{high_bit_depth_count} images are not 8-bit: {black:g} is read as black and {white:g} as white."
        )
    elif parent_preprocess and not preprocess.value_range:
        preprocess = replace(preprocess, value_range=parent_preprocess.value_range)
    scan = replace(scan, preprocess=preprocess)
    return ImageDataset(dataset.classes, notes, dataset.source, dataset.rows, scan, dataset.parent_history)
