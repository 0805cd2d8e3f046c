"""In-memory data: (inputs, labels) pairs and indexable objects."""

import numpy as np
import pytest

from flaxtune.data.sources import open_source

IMAGES = np.random.default_rng(0).integers(0, 256, (36, 8, 8, 3), np.uint8)
LABELS = np.arange(36) % 12


class DatasetWithClasses(list):
    """A map-style dataset with a `classes` attribute, like those of torchvision."""

    def __init__(self, items, classes):
        super().__init__(items)
        self.classes = classes


def map_images_to_labels(images, labels):
    return {image.tobytes(): label for image, label in zip(images, labels, strict=True)}


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, LABELS),
        (list(IMAGES), list(LABELS)),
        (IMAGES.astype(np.float32) / 255, LABELS.astype(float)),
        list(zip(IMAGES, LABELS, strict=True)),
        [{"image": image, "label": label} for image, label in zip(IMAGES, LABELS, strict=True)],
        {"train": (IMAGES[:24], LABELS[:24]), "validation": (IMAGES[24:], LABELS[24:])},
    ],
)
def test_images_stay_paired_with_their_integer_labels(load_dataset, data):
    dataset = load_dataset(data)
    assert dataset.classes == tuple(map(str, range(12)))
    actual = map_images_to_labels(dataset.images(range(36)), dataset.labels)
    assert actual == map_images_to_labels(IMAGES, LABELS)


def test_classes_attribute_provides_the_class_names():
    source = open_source(DatasetWithClasses([(IMAGES[0], 1), (IMAGES[1], 0)], ("zebra", "ant")))
    assert source.classes == ("zebra", "ant")
    assert source.examples[0].label == "ant"


def test_splits_are_matched_by_class_name_and_keep_the_training_order():
    items = [(IMAGES[0], 0), (IMAGES[1], 1)]
    source = open_source(
        {
            "val": DatasetWithClasses(items, ("ant", "zebra")),
            "train": DatasetWithClasses(items, ("zebra", "ant")),
        }
    )
    assert source.classes == ("zebra", "ant")
    assert [example.label for example in source.examples] == ["ant", "zebra", "zebra", "ant"]
