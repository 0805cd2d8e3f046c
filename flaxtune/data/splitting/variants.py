"""Variant groups: examples that share a split, but remain separate examples with their own labels.

Texts are variants if they differ only in punctuation. Images are variants if they are near-duplicates
after a reflection or a rotation by a multiple of 90 degrees.
"""

import functools
import re
import unicodedata

import numpy as np

from flaxtune.data.scan import hash_bytes
from flaxtune.data.splitting.components import label_connected_components
from flaxtune.data.splitting.duplicates import (
    THUMBNAIL_SIZE,
    find_exact_duplicates,
    find_near_duplicate_pairs,
    is_in_oversized_cluster,
)

# Where punctuation carries meaning: -5, .5, 3.5, 12:30, 5% and C#.
_SIGNIFICANT_TOKEN = re.compile(r"(?:(?<![\w.-])[-.])?\d+(?:[^\w\s]\d+)*|%|(?<=\w)#")
_ORIENTATION_MARGIN = 0.3  # as a fraction of an image's contrast
_MAX_LEVEL_DIFFERENCES = (0, 1, 255)  # between the gray levels of variants, strictest first


def compute_text_key(text: str) -> str:
    """Return a hash that is equal for texts that differ only in case, whitespace or punctuation.

    >>> compute_text_key("Can't top-up!") == compute_text_key("cant top up")
    True
    >>> compute_text_key("3.5") == compute_text_key("35")
    False
    """
    normalized = unicodedata.normalize("NFKC", text.replace("\N{ACUTE ACCENT}", "'")).casefold()
    stripped = normalized.translate(dict.fromkeys(map(ord, filter(_is_ignored, set(normalized)))))
    parts = [stripped, *_SIGNIFICANT_TOKEN.findall(normalized)] if stripped else normalized.split()
    return hash_bytes(" ".join(parts).encode(errors="replace"))


@functools.cache
def _is_ignored(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] == "P" or category == "Cf" or character.isspace() or character in "`~"


def group_image_variants(
    fingerprints: np.ndarray, exact_duplicate_ids: np.ndarray, duplicate_ids: np.ndarray
) -> np.ndarray:
    """Return an ID for each fingerprint that is equal for variants and near-duplicates.

    Args:
        fingerprints: the perceptual fingerprints of the images.
        exact_duplicate_ids: the result of `find_exact_duplicates`.
        duplicate_ids: the result of `group_duplicates`.
    """
    unique_indices = np.unique(exact_duplicate_ids)
    cluster_ids, cluster_indices = np.unique(duplicate_ids, return_inverse=True)
    source_indices, symmetries, oriented = _orient_canonically(fingerprints[unique_indices])
    # Pillow's reduction of a thumbnail treats the right and bottom edges differently from the others.
    near_pairs = find_near_duplicate_pairs(oriented, border=1)
    # Among many similar fingerprints, the approximate search can miss an identical one.
    exact_pairs = np.column_stack([find_exact_duplicates(oriented), np.arange(len(oriented))])
    pairs = np.concatenate([near_pairs, exact_pairs])
    pairs = pairs[symmetries[pairs[:, 0]] != symmetries[pairs[:, 1]]]
    first, second = oriented["grey"][pairs.T]
    differences = (np.maximum(first, second) - np.minimum(first, second)).max(1)
    cluster_pairs = cluster_indices[unique_indices][source_indices[pairs]]

    # Where a tolerance merges the frames of a fixed camera, the groups of a stricter one remain.
    variant_ids = np.arange(len(cluster_ids))
    for max_difference in _MAX_LEVEL_DIFFERENCES:
        components = label_connected_components(
            len(variant_ids), cluster_pairs[differences <= max_difference]
        )
        variant_ids = np.where(is_in_oversized_cluster(components), variant_ids, components)
    return variant_ids[cluster_indices]


def _orient_canonically(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Transform each fingerprint to the orientations that best correlate with a fixed gradient.

    This avoids a search over all eight orientations. Compression can reorder scores that are nearly equal,
    so every orientation within a margin of the best is included.

    Returns:
        For each orientation: its index in `fingerprints`, its symmetry index, and the oriented fingerprint.
    """
    gray_permutations = _list_symmetries(THUMBNAIL_SIZE)
    ramp = np.linspace(-1, 1, THUMBNAIL_SIZE, dtype=np.float32)
    gradient = (2 * ramp[:, None] + ramp).ravel()
    templates = gradient[gray_permutations.argsort(1)].T / np.linalg.norm(gradient)
    thumbnails = fingerprints["grey"].astype(np.float32)
    scores = thumbnails @ templates
    thresholds = scores.max(1) - _ORIENTATION_MARGIN * thumbnails.std(1)
    source_indices, symmetries = np.nonzero(scores >= thresholds[:, None])

    oriented = fingerprints[source_indices]
    color_permutations = (3 * _list_symmetries(4)[:, :, None] + np.arange(3)).reshape(8, -1)
    for symmetry in range(8):
        mask = symmetries == symmetry
        oriented["grey"][mask] = oriented["grey"][mask][:, gray_permutations[symmetry]]
        oriented["colour"][mask] = oriented["colour"][mask][:, color_permutations[symmetry]]
    return source_indices, symmetries, oriented


def _list_symmetries(side: int) -> np.ndarray:
    """Return the eight symmetries of a square as pixel permutations, of shape [8, side * side]."""
    indices = np.arange(side * side).reshape(side, side)
    return np.stack([np.rot90(grid, count).ravel() for grid in (indices, indices.T) for count in range(4)])
