"""Detecting near-duplicate images, such as re-encoded or resized copies, by their perceptual fingerprints.

A fingerprint consists of a 16 x 16 grayscale thumbnail, a 4 x 4 color thumbnail and their value range.
"""

from collections.abc import Sequence

import numpy as np

from flaxtune.data.images.value_range import ValueRange
from flaxtune.data.splitting.components import label_connected_components

THUMBNAIL_SIZE = 16
# The field names are stored in seen.npz.
FINGERPRINT_DTYPE = np.dtype(
    [("grey", "u1", THUMBNAIL_SIZE * THUMBNAIL_SIZE), ("colour", "u1", 4 * 4 * 3), ("range", "<f4", 2)]
)

# Limits on the root mean square (RMS) difference between the gray levels of near-duplicates. A relative
# limit is a fraction of the contrast, which is the standard deviation of the gray levels.
MAX_RMS_DIFFERENCE = 4.5
MAX_RELATIVE_RMS_DIFFERENCE = 0.15
# In a low-contrast image, compression noise is a larger fraction of the contrast.
LOW_CONTRAST_MAX_RMS_DIFFERENCE = 1.1
LOW_CONTRAST_MAX_RELATIVE_RMS_DIFFERENCE = 0.45
MAX_COLOR_DIFFERENCE = 5
# A cluster of similar images above both limits is not a set of copies, but the frames of a fixed camera.
MAX_CLUSTER_SIZE = 16
MAX_CLUSTER_FRACTION = 0.02

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_POOLING_MATRIX_1D = np.kron(np.eye(4), np.full((THUMBNAIL_SIZE // 4, 1), 4 / THUMBNAIL_SIZE))
_POOLING_MATRIX = np.kron(_POOLING_MATRIX_1D, _POOLING_MATRIX_1D).T.astype(np.float32)  # averages to 4 x 4
_HASH_BITS = 192
_NEIGHBOR_COUNT = 2
_MAX_HAMMING_DISTANCE = 40
_CHUNK_SIZE = 4096  # bounds the size of temporary arrays


def compute_fingerprints(thumbnails: Sequence[bytes], value_ranges: Sequence[ValueRange]) -> np.ndarray:
    """Return an array of `FINGERPRINT_DTYPE` with one element for each thumbnail.

    Args:
        thumbnails: the RGB pixels of square images of `THUMBNAIL_SIZE`.
        value_ranges: the original pixel values that are black and white in each thumbnail.
    """
    pixel_count = THUMBNAIL_SIZE * THUMBNAIL_SIZE
    pixels = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, pixel_count, 3).astype(np.float32)
    fingerprints = np.empty(len(pixels), FINGERPRINT_DTYPE)
    fingerprints["grey"] = (pixels.reshape(-1, 3) @ _LUMA_WEIGHTS).reshape(-1, pixel_count) + 0.5
    fingerprints["colour"] = (_POOLING_MATRIX @ pixels).reshape(-1, 4 * 4 * 3) + 0.5
    fingerprints["range"] = np.reshape(value_ranges, (-1, 2))
    return fingerprints


def is_all_grayscale(fingerprints: np.ndarray) -> bool:
    """Return whether the three color channels are equal in every fingerprint."""
    colors = fingerprints["colour"].reshape(-1, 3)
    return bool((colors[:, 1:] == colors[:, :1]).all())


def find_exact_duplicates(fingerprints: np.ndarray) -> np.ndarray:
    """Return, for each fingerprint, the index of the first one that equals it."""
    first_indices: dict[bytes, int] = {}
    keys = np.ascontiguousarray(fingerprints).view(f"V{FINGERPRINT_DTYPE.itemsize}").tolist()
    return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)], np.intp)


def group_duplicates(fingerprints: np.ndarray, exact_duplicate_ids: np.ndarray) -> np.ndarray:
    """Return an ID for each fingerprint that is equal for near-duplicates.

    `exact_duplicate_ids` is the result of `find_exact_duplicates(fingerprints)`.
    """
    unique_indices, inverse_indices = np.unique(exact_duplicate_ids, return_inverse=True)
    pairs = find_near_duplicate_pairs(fingerprints[unique_indices])
    cluster_ids = label_connected_components(len(unique_indices), pairs)
    duplicate_ids = np.where(
        is_in_oversized_cluster(cluster_ids), np.arange(len(unique_indices)), cluster_ids
    )
    return duplicate_ids[inverse_indices]


def is_in_oversized_cluster(cluster_ids: np.ndarray) -> np.ndarray:
    """Return whether each element's cluster is too large to consist of copies of one image."""
    max_size = max(MAX_CLUSTER_SIZE, MAX_CLUSTER_FRACTION * len(cluster_ids))
    return np.bincount(cluster_ids)[cluster_ids] > max_size


def find_near_duplicate_pairs(fingerprints: np.ndarray, border: int = 0) -> np.ndarray:
    """Return index pairs, of shape [n, 2], of fingerprints that differ by no more than compression noise.

    A local difference within `border` pixels of an edge does not separate a pair.
    """
    candidates = _find_candidate_pairs(fingerprints["grey"])
    chunks = np.split(candidates, range(_CHUNK_SIZE, len(candidates), _CHUNK_SIZE))
    return np.concatenate(
        [
            pairs[_are_near_duplicates(fingerprints[pairs[:, 0]], fingerprints[pairs[:, 1]], border)]
            for pairs in chunks
        ]
    )


def _are_near_duplicates(first: np.ndarray, second: np.ndarray, border: int) -> np.ndarray:
    """Compare the fingerprint arrays `first` and `second` elementwise."""
    first_gray = first["grey"].astype(np.float32)
    second_gray = second["grey"].astype(np.float32)
    contrast = np.minimum(first_gray.std(1), second_gray.std(1))
    low_contrast_tolerance = np.minimum(
        LOW_CONTRAST_MAX_RELATIVE_RMS_DIFFERENCE * contrast, LOW_CONTRAST_MAX_RMS_DIFFERENCE
    )
    tolerance = np.maximum(MAX_RELATIVE_RMS_DIFFERENCE * contrast, low_contrast_tolerance)
    differences = np.abs(first_gray - second_gray)
    rms_difference = np.sqrt(np.square(differences).mean(1))
    has_similar_gray = rms_difference <= np.minimum(tolerance, MAX_RMS_DIFFERENCE)

    # A mark or a defect causes a local difference, whereas noise affects the whole image.
    interior = slice(border, THUMBNAIL_SIZE - border)
    interior_differences = differences.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)[:, interior, interior]
    has_no_local_difference = interior_differences.max((1, 2)) <= 1 + 5 * rms_difference

    color_differences = first["colour"].astype(np.int16) - second["colour"]
    has_similar_colors = abs(color_differences).max(1) <= MAX_COLOR_DIFFERENCE
    range_differences = first["range"] - second["range"]
    has_similar_range = abs(range_differences).max(1) <= 0.1 * np.ptp(first["range"], axis=1)
    return has_similar_gray & has_no_local_difference & has_similar_colors & has_similar_range


def _find_candidate_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Return index pairs, of shape [n, 2], of grayscale thumbnails that may be near-duplicates.

    This is an approximate search: the hashes are sorted once for each rotation of their bytes, and
    neighbors in any of these orders are candidates if their Hamming distance is small.
    """
    hashes = _compute_simhashes(thumbnails)
    hash_words = np.ascontiguousarray(hashes.view(np.uint64).T)
    wrapped_hashes = np.concatenate([hashes, hashes[:, :8]], axis=1)
    encoded_pairs = []
    for start in range(hashes.shape[1]):
        order = wrapped_hashes[:, start : start + 8].copy().view(">u8").ravel().astype(np.uint64).argsort()
        sorted_words = hash_words.take(order, axis=1)
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            distances = np.bitwise_count(sorted_words[:, offset:] ^ sorted_words[:, :-offset]).sum(0)
            is_close = distances <= _MAX_HAMMING_DISTANCE
            first = order[offset:][is_close]
            second = order[:-offset][is_close]
            encoded_pairs.append(np.minimum(first, second) * len(thumbnails) + np.maximum(first, second))
    return np.stack(np.divmod(np.unique(np.concatenate(encoded_pairs)), len(thumbnails)), axis=1)


def _compute_simhashes(thumbnails: np.ndarray) -> np.ndarray:
    """Return the packed signs of random projections, whose Hamming distance grows with the angle."""
    directions = np.random.default_rng(0).standard_normal((THUMBNAIL_SIZE**2, _HASH_BITS), np.float32)
    directions -= directions.mean(0)  # ignores the mean brightness, which would dominate every hash
    chunks = np.split(thumbnails, range(_CHUNK_SIZE, len(thumbnails), _CHUNK_SIZE))
    return np.concatenate(
        [np.packbits(chunk.astype(np.float32) @ directions > 0, axis=1) for chunk in chunks]
    )
