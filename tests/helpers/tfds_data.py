"""Writing a small prepared TFDS dataset."""

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)
CLASS_NAMES = ("rose", "daisy")


def write_tfds_dataset(directory, **splits):
    """Write the dataset "flowers" as ArrayRecord files, and return its "tfds:" string.

    The name of `directory` is the version. Each split is a list of (index into IMAGES, class ID) pairs.
    """
    directory.mkdir(parents=True)
    version = tfds.core.Version(directory.name)
    identity = tfds.core.DatasetIdentity("flowers", version, str(directory), __name__)
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=CLASS_NAMES)}
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=8, file_format="array_record")
    writer.initialize_splits(list(splits))
    for split, pairs in splits.items():
        records = [{"image": Image.fromarray(IMAGES[index]), "label": label} for index, label in pairs]
        writer.add_examples({split: records})
    writer.close_all()
    return f"tfds:{directory}"
