"""Synthetic data sets for timings. Each writer returns the path to pass as `--data`."""

import csv

import numpy as np
from PIL import Image

WORDS = [f"w{index}" for index in range(3000)]


def write_images(directory, image_count, class_count, size):
    """Write a directory per class. Each image is its class's 4x4 pattern plus noise, upscaled."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 200, (class_count, 4, 4, 3))
    for index in range(image_count):
        label = index % class_count
        pixels = (patterns[label] + rng.integers(0, 56, (4, 4, 3))).astype(np.uint8)
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((size, size)).save(directory / f"{label}/{index}.jpg")
    return directory


def get_target_columns(output_count):
    return [f"y{index}" for index in range(output_count)]


def write_image_table(directory, image_count, output_count, size, task):
    """Write images and a table. Each target is one pixel's brightness, thresholded for multi-label data."""
    rng = np.random.default_rng(0)
    rows = []
    directory.mkdir(parents=True)
    for index in range(image_count):
        pixels = rng.integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(pixels).resize((size, size)).save(directory / f"{index}.jpg")
        values = pixels.ravel()[:output_count]
        targets = values if task == "regression" else (values > 180).astype(int)
        rows.append([f"{index}.jpg", *targets])
    return write_table(directory / "labels.csv", ["image", *get_target_columns(output_count)], rows)


def write_texts(directory, text_count, class_count):
    """Write a table of texts with log-normal lengths. A third of the words are specific to the class."""
    rng = np.random.default_rng(0)
    rows = []
    directory.mkdir(parents=True)
    for index in range(text_count):
        label = index % class_count
        length = int(np.clip(rng.lognormal(2.7, 0.6), 3, 100))
        class_words = rng.integers(10, size=length) + 10 * label
        words = np.where(rng.random(length) < 1 / 3, class_words, rng.integers(len(WORDS), size=length))
        rows.append([" ".join(WORDS[word] for word in words), label])
    return write_table(directory / "labels.csv", ["text", "label"], rows)


def write_table(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])
    return path
