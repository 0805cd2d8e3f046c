"""Measure near-duplicate detection: `python benchmarks/near_duplicates.py DATA...` prints a row per data set.

"Grouped" is the fraction of a data set's images that are merged into another image's leakage group. The other
columns are the recall on transformed copies of 200 random images.
"""

import io
import itertools
import random
import sys

import numpy as np
from PIL import Image

from flaxtune.data.example import Example
from flaxtune.data.images.loader import scan_images
from flaxtune.data.row_cache import Allowance
from flaxtune.data.settings import Budget, Preprocess
from flaxtune.data.sources import open_source
from flaxtune.data.splitting.duplicates import find_exact_duplicates, group_duplicates
from flaxtune.data.splitting.variants import group_image_variants

SAMPLE_SIZE = 200


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_resized(image, scale):
    return encode_image(image.resize([round(scale * side) for side in image.size]), "PNG")


TRANSFORMS = {
    "Saved as JPEG at quality 80": lambda image: encode_image(image, "JPEG", quality=80),
    "At quality 50": lambda image: encode_image(image, "JPEG", quality=50),
    "Resized to 78%": lambda image: encode_resized(image, 0.78),
    "Resized to half": lambda image: encode_resized(image, 0.5),
}
TRANSFORMS_AFTER_TRANSPOSING = {
    "Mirrored or rotated": lambda image: encode_image(image, "BMP"),
    "And saved at quality 80": TRANSFORMS["Saved as JPEG at quality 80"],
    "And resized to half": TRANSFORMS["Resized to half"],
}


def compute_fingerprints(examples):
    return scan_images(examples, Preprocess(32), Allowance(Budget()), 0, None).fingerprints


def find_duplicate_groups(fingerprints):
    return group_duplicates(fingerprints, find_exact_duplicates(fingerprints))


def find_variant_groups(fingerprints):
    exact_ids = find_exact_duplicates(fingerprints)
    return group_image_variants(fingerprints, exact_ids, group_duplicates(fingerprints, exact_ids))


def measure_recall(find_groups, fingerprints, original_indices, encoded_copies):
    """Return the fraction of the copies that `find_groups` puts in the group of their original."""
    copies = [Example("copy", "", lambda content=content: content) for content in encoded_copies]
    groups = find_groups(np.concatenate([fingerprints, compute_fingerprints(copies)]))
    return np.mean(groups[original_indices] == groups[len(fingerprints) :])


def measure_data_set(data):
    examples = open_source(data).examples
    fingerprints = compute_fingerprints(examples)
    grouped_fraction = 1 - len(np.unique(find_variant_groups(fingerprints))) / len(fingerprints)
    indices = random.Random(0).sample(range(len(examples)), SAMPLE_SIZE)
    originals = [Image.open(examples[index].read_content()).convert("RGB") for index in indices]
    transposed = list(map(Image.Image.transpose, originals, itertools.cycle(Image.Transpose)))
    recalls = [
        measure_recall(find_duplicate_groups, fingerprints, indices, map(transform, originals))
        for transform in TRANSFORMS.values()
    ]
    recalls += [
        measure_recall(find_variant_groups, fingerprints, indices, map(transform, transposed))
        for transform in TRANSFORMS_AFTER_TRANSPOSING.values()
    ]
    return [data, f"{grouped_fraction:.2%}", *(f"{recall:.1%}" for recall in recalls)]


if __name__ == "__main__":
    header = ["Data set", "Grouped", *TRANSFORMS, *TRANSFORMS_AFTER_TRANSPOSING]
    for cells in [header, *map(measure_data_set, sys.argv[1:])]:
        print("|", " | ".join(cells), "|")
