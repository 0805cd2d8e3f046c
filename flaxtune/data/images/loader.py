"""Decoding many images in threads. Each file is read once, and all failures are reported in one error."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from flaxtune.data.example import Example, format_names
from flaxtune.data.images.decode import (
    DecodedImage,
    ImageContent,
    convert_to_8_bit,
    crop_center,
    decode_image,
    read_image,
    resize_image,
    to_rgb_bytes,
)
from flaxtune.data.images.value_range import (
    ValueRange,
    choose_value_range,
    compute_pixel_range,
    describe_range_mismatch,
    is_standard_range,
)
from flaxtune.data.row_cache import Allowance, RowCache
from flaxtune.data.scan import (
    DATA_CHANGED_MESSAGE,
    REPAIR_ADVICE,
    SINGLE_HOST,
    Hosts,
    ProgressCallback,
    collect_error,
    hash_bytes,
    raise_collected_errors,
)
from flaxtune.data.settings import Preprocess, get_height_width
from flaxtune.data.splitting.duplicates import FINGERPRINT_DTYPE, THUMBNAIL_SIZE, compute_fingerprints
from flaxtune.errors import InputError
from flaxtune.system.concurrency import THREAD_COUNT, parallel_map

_MAX_CHUNK_SIZE = 32  # images in one task of the thread pool


@dataclass(frozen=True, eq=False)
class ScannedImages:
    """The `ScannedExamples` of images, with a cache of their preprocessed pixels."""

    content_hashes: list[str]
    value_ranges: list[ValueRange | None]  # the minimum and maximum of each image, or None if it is 8-bit
    fingerprints: np.ndarray
    examples: Sequence[Example]
    preprocess: Preprocess
    cache: RowCache

    def get_batch(self, indices: np.ndarray) -> np.ndarray:
        """Return the images at `indices`, as uint8 [n, height, width, 3]. Uncached ones are decoded again."""
        is_cached = self.cache.has(indices)
        if is_cached.all():
            return self.cache.get(indices)
        images = np.empty((len(indices), *self.cache.shape), np.uint8)
        images[is_cached] = self.cache.get(indices[is_cached])
        images[~is_cached] = self._decode_uncached(indices[~is_cached].tolist())
        self.cache.put(indices[~is_cached], images[~is_cached])
        return images

    def _decode_uncached(self, indices: list[int]) -> np.ndarray:
        """Decode the images at `indices`, and verify that their content is the same as in the scan."""
        errors: list[str] = []

        def verify_and_decode(index: int) -> np.ndarray:
            content = read_image(self.examples[index].read_content())
            if hash_bytes(content) != self.content_hashes[index]:
                raise InputError("it has changed")
            return _resize_and_crop(decode_image(content, self.preprocess), self.preprocess)

        def try_decode(index: int) -> Any:
            return collect_error(verify_and_decode, index, self.examples[index].name, errors)

        images = list(parallel_map(try_decode, indices, THREAD_COUNT, 4 * THREAD_COUNT))
        raise_collected_errors(errors, DATA_CHANGED_MESSAGE)
        return np.stack(images)


class _ImageMetadata(NamedTuple):
    """The leading fields of `ScannedImages`, for a chunk, a host's shard or all of the images."""

    content_hashes: list[str]
    value_ranges: list[ValueRange | None]
    fingerprints: np.ndarray


class _ScannedImage(NamedTuple):
    content_hash: str
    value_range: ValueRange | None  # None for an 8-bit image
    thumbnail: bytes
    thumbnail_range: ValueRange
    pixels: np.ndarray | None  # None for a high-bit-depth image if the dataset's value range is not yet known


def scan_images(
    examples: Sequence[Example],
    preprocess: Preprocess,
    allowance: Allowance,
    cache_count: int,
    progress: ProgressCallback | None = None,
    hosts: Hosts = SINGLE_HOST,
) -> ScannedImages:
    """Decode, hash and fingerprint this host's shard of `examples`, and gather the other hosts' results.

    The pixels of the first `cache_count` examples are cached within `allowance`, except for high-bit-depth
    images if `preprocess` has no value range yet.

    Raises:
        InputError: if any image cannot be decoded, or the hosts have different examples.
    """
    listing_hash = hash_bytes(repr([(example.name, example.label) for example in examples]).encode())
    if len(set(hosts.gather(listing_hash))) > 1:
        raise InputError("The hosts find different images or labels. Give them all the same data.")
    cache = RowCache(cache_count, (*get_height_width(preprocess.size), 3), np.uint8, allowance)
    errors: list[str] = []

    def scan_example(example: Example) -> _ScannedImage:
        return _scan_image(read_image(example.read_content()), preprocess)

    def scan_chunk(indices: Sequence[int]) -> _ImageMetadata:
        images: list[_ScannedImage] = []
        pixels_by_index: dict[int, np.ndarray] = {}
        for index in indices:
            example = examples[index]
            if image := collect_error(scan_example, example, _format_location(example), errors):
                images.append(image)
                if image.pixels is not None and index < cache_count:
                    pixels_by_index[index] = image.pixels
        if pixels_by_index:
            cache.put(list(pixels_by_index), np.stack(list(pixels_by_index.values())))
        return _ImageMetadata(
            [image.content_hash for image in images],
            [image.value_range for image in images],
            compute_fingerprints(
                [image.thumbnail for image in images], [image.thumbnail_range for image in images]
            ),
        )

    shard_indices = range(hosts.process_index, len(examples), hosts.process_count)
    shard_size = len(shard_indices)
    shard = _ImageMetadata([], [], np.empty(shard_size, FINGERPRINT_DTYPE))
    chunk_size = max(1, min(_MAX_CHUNK_SIZE, shard_size // (4 * THREAD_COUNT)))
    chunks = parallel_map(
        scan_chunk, itertools.batched(shard_indices, chunk_size), THREAD_COUNT, 2 * THREAD_COUNT
    )
    for chunk_count, chunk in enumerate(chunks, 1):
        offset = len(shard.content_hashes)
        shard.fingerprints[offset : offset + len(chunk.fingerprints)] = chunk.fingerprints
        shard.content_hashes.extend(chunk.content_hashes)
        shard.value_ranges.extend(chunk.value_ranges)
        if progress:
            progress(min(chunk_count * chunk_size, shard_size), shard_size)
    raise_collected_errors([error for host_errors in hosts.gather(errors) for error in host_errors])
    metadata = shard if hosts.process_count == 1 else _gather_shards(shard, hosts, len(examples))
    return ScannedImages(*metadata, examples, preprocess, cache)


def compute_file_fingerprint(path: os.PathLike[str]) -> np.ndarray:
    """Return the perceptual fingerprint of an image file, as a scalar array of `FINGERPRINT_DTYPE`."""
    image = _scan_image(read_image(path), Preprocess(4 * THUMBNAIL_SIZE))
    return compute_fingerprints([image.thumbnail], [image.thumbnail_range]).reshape(())


def _scan_image(content: ImageContent, preprocess: Preprocess) -> _ScannedImage:
    decoded = decode_image(content, preprocess)
    image_range = _measure_value_range(decoded)
    # The thumbnail does not depend on the run's value range, so that other runs recognize the image too.
    thumbnail_range = choose_value_range(image_range, min_coverage=1 / 32) if image_range else (0.0, 255.0)
    thumbnail_source = convert_to_8_bit(decoded, thumbnail_range)
    pixels = None
    if not image_range or preprocess.value_range:
        resized = resize_image(decoded, preprocess)
        pixels = crop_center(resized, preprocess.size)
        if not image_range and 4 * THUMBNAIL_SIZE <= min(resized.size) < min(thumbnail_source.size):
            thumbnail_source = resized  # gives an equivalent thumbnail in less time
    thumbnail = thumbnail_source.resize(
        (THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, reducing_gap=4
    )
    if is_standard_range(thumbnail_range):
        thumbnail_range = (0, 255)  # so that an image has the same fingerprint in every dtype
    return _ScannedImage(hash_bytes(content), image_range, to_rgb_bytes(thumbnail), thumbnail_range, pixels)


def _gather_shards(local_shard: _ImageMetadata, hosts: Hosts, image_count: int) -> _ImageMetadata:
    """Interleave the shards of all hosts, which restores the order of the examples."""
    metadata = _ImageMetadata(
        [""] * image_count, [None] * image_count, np.empty(image_count, FINGERPRINT_DTYPE)
    )
    shards = hosts.gather(
        [local_shard.content_hashes, local_shard.value_ranges, local_shard.fingerprints.tobytes().hex()]
    )
    for process_index, (content_hashes, value_ranges, fingerprints_hex) in enumerate(shards):
        shard_slice = slice(process_index, None, hosts.process_count)
        metadata.content_hashes[shard_slice] = content_hashes
        metadata.value_ranges[shard_slice] = [bounds and tuple(bounds) for bounds in value_ranges]
        metadata.fingerprints[shard_slice] = np.frombuffer(bytes.fromhex(fingerprints_hex), FINGERPRINT_DTYPE)
    return metadata


def decode_files(
    images: Iterable[Any], preprocess: Preprocess, batch_size: int = 32
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield the names and the uint8 pixels of each batch of `images`, in order.

    Args:
        images: paths, file contents, arrays or Pillow images. An image without a path is named by its index.
        preprocess: the preprocessing of the model.
        batch_size: the maximum number of images in a batch.

    Raises:
        InputError: naming every unreadable image, after all the readable ones have been yielded.
    """
    decoding_errors: list[str] = []
    listing_errors: list[str] = []

    def load_image(image: Any) -> tuple[np.ndarray, ValueRange | None]:
        decoded = decode_image(read_image(image), preprocess)
        pixels = _resize_and_crop(decoded, preprocess)
        return pixels, _measure_value_range(decoded) if preprocess.value_range else None

    def try_load(indexed_image: tuple[int, Any]) -> tuple[str, Any]:
        index, image = indexed_image
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else str(index)
        return name, collect_error(load_image, image, name, decoding_errors)

    def iterate_until_error() -> Iterator[Any]:
        try:
            yield from images
        except InputError as error:
            listing_errors.append(str(error))

    results = parallel_map(
        try_load, enumerate(iterate_until_error()), THREAD_COUNT, batch_size + THREAD_COUNT
    )
    for batch in itertools.batched(((name, *result) for name, result in results if result), batch_size):
        names, pixels, image_ranges = zip(*batch, strict=True)
        check_value_ranges(names, image_ranges, preprocess)
        yield list(names), np.stack(pixels)
    raise_collected_errors(decoding_errors, "\n".join([REPAIR_ADVICE, *listing_errors]))
    if listing_errors:
        raise InputError(listing_errors[0])


def check_value_ranges(
    names: Sequence[str], image_ranges: Sequence[ValueRange | None], preprocess: Preprocess
) -> None:
    """Raise an InputError if `image_ranges` are on another scale than the one `preprocess` was fitted to."""
    if cause := describe_range_mismatch(image_ranges, preprocess):
        raise InputError(
            f"The images {format_names(names, 3)} are on another scale than the training images: {cause}. "
            "Convert them to the scale of the training images."
        )


def _resize_and_crop(decoded: DecodedImage, preprocess: Preprocess) -> np.ndarray:
    return crop_center(resize_image(decoded, preprocess), preprocess.size)


def _measure_value_range(decoded: DecodedImage) -> ValueRange | None:
    """Return the minimum and maximum of a high-bit-depth image, or None for an 8-bit image."""
    return compute_pixel_range(decoded.pixels) if isinstance(decoded.pixels, np.ndarray) else None


def _format_location(example: Example) -> str:
    return f"{example.location}, {example.name}" if example.location else example.name
