"""The `Inputs` base class: everything that differs between input types such as arrays, images and texts."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from PIL import Image

from flaxtune.config.schema import Config
from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import (
    ExampleSequence,
    convert_to_arrays,
    count_rows,
    format_spec,
    get_example_spec,
    index_by_example,
    stack_examples,
    take_rows,
)
from flaxtune.data.example import Example, Source
from flaxtune.data.row_cache import Allowance, RowCache
from flaxtune.data.scan import (
    DATA_CHANGED_MESSAGE,
    Hosts,
    ProgressCallback,
    ScannedExamples,
    collect_error,
    hash_bytes,
    raise_collected_errors,
)
from flaxtune.data.splitting.split import Dataset
from flaxtune.data.tree_row_cache import TreeRowCache
from flaxtune.errors import InputError
from flaxtune.inputs.specs import ArraySpec, PreprocessScript, flatten_example_spec

_SCAN_BATCH_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Inputs:
    """An input type, which defines how examples are decoded, augmented and passed to the model.

    The base class handles arrays: an example is any pytree of arrays, and the model receives it unchanged.
    To add an input type, define a frozen dataclass that inherits from this one and sets at least `name` and
    `decode`. Override `views`, `draws` and `prepare` for augmentation, and `picture` for the report.

    Attributes:
        name: a class attribute that identifies the input type in a run directory.
        varies_in_length: a class attribute that is true if examples are padded to different lengths.
        setting_names: a class attribute that lists the config keys that `configure` reads.
        has_fixed_shape: a class attribute that is true if the settings alone determine an example's shape.
        supports_occlusion: a class attribute that is true if `explain` applies, which requires uint8 examples
            of shape [height, width, 3].
        native_format: a class attribute that names the export format of pretrained models, besides ONNX.
        form: the shapes and dtypes of one decoded example, as text such as "tokens: int32[8]". It is
            inferred from the first example of the data, and an example that differs is rejected.
        array_specs: the same information as `form`, as an `ArraySpec` for each array.
    """

    name: ClassVar[str] = "arrays"
    varies_in_length: ClassVar[bool] = False
    setting_names: ClassVar[tuple[str, ...]] = ()
    has_fixed_shape: ClassVar[bool] = False
    supports_occlusion: ClassVar[bool] = False
    native_format: ClassVar[str | None] = None

    form: str = dataclasses.field(default="", kw_only=True)
    # Excluded from the repr, which run identities and feature keys contain.
    array_specs: tuple[ArraySpec, ...] = dataclasses.field(
        default=(), kw_only=True, repr=False, compare=False
    )

    # Decoding

    def configure(self, config: Config, source: Source) -> Self:
        """Return a copy with the settings in `config`, and the `form` of the first example of `source`."""
        first_example = source.examples[0]
        if type(self) is Inputs and isinstance(
            first_example.read_content(), str | bytes | os.PathLike | Image.Image
        ):
            raise InputError("Give image_size with a custom module: the size of the images that it takes.")
        example_spec = dataclasses.replace(self, form="").get_example_spec(first_example)
        return dataclasses.replace(
            self, form=format_spec(example_spec), array_specs=flatten_example_spec(example_spec)
        )

    @property
    def text_column(self) -> str | None:
        """The name of the table column that holds the examples, or None if they are not texts."""
        return None

    def decode(self, value: Any) -> PyTree:
        """Convert one raw example to arrays. This runs on the host, and must be deterministic.

        If it raises, the run stops with one error that lists every example that could not be decoded.

        Args:
            value: the example as the data provides it. For a table, this is the path of a file.

        Returns:
            An array or a pytree of arrays, without a batch axis. The values must be finite, and all
            examples must have the same shapes and dtypes. The default returns `value`.
        """
        return value

    def get_example_spec(self, example: Example | None = None) -> PyTree:
        """Return the `jax.ShapeDtypeStruct` pytree of a decoded example, given any one `example`.

        `example` may be None only if `has_fixed_shape` or `varies_in_length` is true.
        """
        assert example is not None
        return get_example_spec(self._decode_batch([example.name], [example.read_content()]))

    def scan_examples(
        self,
        examples: Sequence[Example],
        allowance: Allowance,
        cache_count: int,
        progress: ProgressCallback | None,
        hosts: Hosts,
    ) -> ScannedExamples:
        """Decode, validate and hash every example.

        Args:
            examples: the examples of a source.
            allowance: the byte budget for caching decoded examples.
            cache_count: the number of leading examples that will be read again, and are worth caching.
            progress: called with the number of scanned examples and their total.
            hosts: the hosts among which the work may be sharded.

        Raises:
            InputError: if an example cannot be decoded.
        """
        cache = TreeRowCache(
            self.get_example_spec(examples[0]),
            lambda leaf: RowCache(cache_count, leaf.shape, leaf.dtype, allowance),
        )
        scan = _ScannedArrays(self, examples, [], cache)
        for indices in map(np.array, itertools.batched(range(len(examples)), _SCAN_BATCH_SIZE)):
            batch = scan.decode_examples(indices)
            scan.content_hashes.extend(_hash_examples(batch))
            if cached_count := np.count_nonzero(indices < cache_count):
                cache.put(indices[:cached_count], take_rows(batch, slice(cached_count)))
            if progress:
                progress(len(scan.content_hashes), len(examples))
        return scan

    def fit_to_dataset(self, dataset: Dataset, parent_inputs: Self | None) -> tuple[Self, Dataset]:
        """Fit any preprocessing that depends on the training split, such as the value range of images.

        Args:
            dataset: the scanned and split examples.
            parent_inputs: the inputs of the initial model, if it has any.

        Returns:
            The fitted inputs, and the dataset updated to match them.
        """
        return self, dataset

    def check_compatible(self, dataset: Dataset) -> None:
        """Raise an InputError if a model trained with these inputs would misinterpret `dataset`."""

    def iterate_batches(self, data: Any, batch_size: int) -> Iterator[tuple[list[str], PyTree]]:
        """Yield the names and the decoded examples of each batch of `data`, the argument of `predict`."""
        examples = index_by_example(data)
        if self._can_skip_decoding(examples):
            for indices in itertools.batched(range(len(examples)), batch_size):
                names = list(map(str, indices))
                batch = convert_to_arrays(examples[indices[0] : indices[-1] + 1])
                self._validate_batch(names, batch)
                yield names, batch
            return
        for indexed_examples in itertools.batched(enumerate(examples), batch_size):
            names = [str(index) for index, _ in indexed_examples]
            yield names, self._decode_batch(names, [example for _, example in indexed_examples])

    # Model inputs

    def get_padded_lengths(self, batch: PyTree) -> np.ndarray:
        """Return the length to which the first axis of each example of `batch` is padded, of shape [n].

        Each distinct length is compiled separately, so there should be few. 0 means the full length.
        """
        return np.zeros(count_rows(batch), int)

    def coarsen_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Round `lengths` up to fewer distinct values, for too few examples to amortize compilation."""
        return lengths

    @property
    def views(self) -> int | None:
        """The number of distinct augmented views of each training example.

        Epochs cycle through the views, so that the features of frozen stages can be cached for each view.
        None means a new view in every epoch. The default is 1.
        """
        return 1

    def draws(self, seed: int, indices: np.ndarray, view: int | None) -> np.ndarray:
        """Return the augmentation parameters that `prepare` applies to a batch. This runs on the host.

        Each row must depend only on `seed`, its example's index and `view`, so that cached and resumed
        runs are deterministic.

        Args:
            seed: the seed of the run.
            indices: the indices of the examples in the dataset, of shape [n].
            view: the index of the augmented view, or None for no augmentation, as in evaluation.

        Returns:
            An array of shape [n, parameter_count]. The default is one column of zeros.
        """
        return np.zeros((len(indices), 1), np.float32)

    def prepare(self, batch: PyTree, draws: jax.Array, dtype: DTypeLike) -> PyTree:
        """Augment and normalize a decoded batch. This is traced by `jax.jit`, and runs on the device.

        Args:
            batch: results of `decode`, stacked along a leading batch axis.
            draws: the result of `draws` for these examples, of shape [n, parameter_count].
            dtype: the floating-point dtype in which the model computes.

        Returns:
            The input of the model. The default casts the floating-point leaves of `batch` to `dtype`.
        """
        return jax.tree.map(
            lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, batch
        )

    def create_sample_batch(self, example_spec: PyTree) -> PyTree:
        """Return a fixed pseudorandom batch of two prepared examples, to compare the outputs of modules."""
        rng = np.random.RandomState(0)

        def sample_leaf(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            values = rng.random_sample((2, *leaf.shape))
            return (values if jnp.issubdtype(leaf.dtype, jnp.floating) else values > 0.3).astype(leaf.dtype)

        return jax.tree.map(sample_leaf, example_spec)

    # Exporting

    @property
    def matches_native_preprocessing(self) -> bool:
        """Whether the library of `native_format` preprocesses examples exactly as these inputs do."""
        return False

    def disable_augmentation(self) -> Self:
        """Return a copy whose `prepare` traces no augmentation."""
        return self

    def create_export_batch(self) -> PyTree:
        """Return a batch of three decoded examples, on which an export is traced and verified."""
        paths = [spec.path for spec in self.array_specs]
        if not paths or any(len(path) > 1 for path in paths):
            raise InputError(
                f"An ONNX graph takes an array, or a flat tuple or dict of arrays, not {self.form!r}."
            )
        rng = np.random.default_rng(0)
        arrays = [(2 * rng.random((3, *spec.shape))).astype(spec.dtype) for spec in self.array_specs]
        if not paths[0]:
            return arrays[0]
        keys = [key for (key,) in paths]
        return tuple(arrays) if isinstance(keys[0], int) else dict(zip(keys, arrays, strict=True))

    def get_onnx_inputs(self, batch: PyTree) -> dict[str, np.ndarray]:
        """Return the leaves of `batch` in order, with the names and dtypes of the ONNX graph's inputs."""
        return {
            jax.tree_util.keystr(path, simple=True, separator="/") or "input": leaf
            for path, leaf in jax.tree.leaves_with_path(batch)
        }

    def get_onnx_config(self) -> dict[str, Any]:
        """Return additional keys for the config.json of an ONNX export."""
        return {}

    def create_onnx_files(self) -> dict[str, bytes]:
        """Return additional files of an ONNX export, by name."""
        return {}

    def create_onnx_script(self) -> PreprocessScript | None:
        """Return the function that turns raw examples into the ONNX graph's inputs, if there is one."""
        return None

    # Reporting and identity

    def picture(self, batch: PyTree) -> np.ndarray | None:
        """Return the image that represents an example in the report.

        Args:
            batch: one result of `decode`, with a leading batch axis of size 1.

        Returns:
            A uint8 array of shape [height, width, 3], or None (the default) to show only the example's name.
        """
        return None

    def __str__(self) -> str:
        return self.form

    @property
    def feature_key(self) -> str:
        """A key that is equal for two `Inputs` if they convert the same examples to the same arrays."""
        return repr(self)

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved values of its config keys, which a run writes to config.yaml."""
        return {}

    def _can_skip_decoding(self, examples: Any) -> bool:
        """Return whether `examples` are numeric arrays, and `decode` is the identity."""
        is_numeric = isinstance(examples, np.ndarray) and examples.dtype.kind in "biuf"
        return type(self).decode is Inputs.decode and (is_numeric or isinstance(examples, ExampleSequence))

    def _decode_batch(self, names: Sequence[str], values: Sequence[Any]) -> PyTree:
        """Decode and validate the raw examples `values`, and stack them."""
        specs = {(value.shape, value.dtype) if isinstance(value, np.ndarray) else None for value in values}
        if len(specs) == 1 and None not in specs and self._can_skip_decoding(values[0]):
            batch = convert_to_arrays(stack_examples(values))
            self._validate_batch(names, batch)
            return batch
        return stack_examples(self._decode_individually(names, values))

    def _validate_batch(self, names: Sequence[str], batch: PyTree) -> None:
        """Validate `batch` as a whole. Only an invalid batch is unstacked, to name its invalid examples."""
        matches_form = not self.form or format_spec(get_example_spec(batch)) == self.form
        if not (matches_form and _is_finite(batch)):
            self._decode_individually(names, ExampleSequence(batch))

    def _decode_individually(self, names: Sequence[str], values: Sequence[Any]) -> list[PyTree]:
        """Decode and validate each value, and raise one error that names all the invalid ones."""

        def decode_and_validate(value: Any) -> PyTree:
            arrays = convert_to_arrays(self.decode(value))
            if self.form and format_spec(arrays) != self.form:
                raise InputError(f"it is {format_spec(arrays)}, but {self.form} is expected")
            if not _is_finite(arrays):
                raise InputError("it holds NaN or infinity")
            return arrays

        errors: list[str] = []
        decoded_examples = [
            collect_error(decode_and_validate, value, name, errors)
            for name, value in zip(names, values, strict=True)
        ]
        raise_collected_errors(errors, noun="example")
        return decoded_examples


@dataclasses.dataclass(frozen=True, eq=False)
class _ScannedArrays:
    """The `ScannedExamples` of any input type that defines only `decode`."""

    inputs: Inputs
    examples: Sequence[Example]
    content_hashes: list[str]
    cache: TreeRowCache
    fingerprints: None = None

    def decode_examples(self, indices: np.ndarray) -> PyTree:
        """Return the examples at `indices` as a batch, bypassing the cache."""
        examples = [self.examples[index] for index in indices.tolist()]
        names = [example.name for example in examples]
        return self.inputs._decode_batch(names, [example.read_content() for example in examples])

    def get_batch(self, indices: np.ndarray) -> PyTree:
        """Return the examples at `indices` as a batch. Uncached ones are decoded again."""

        def decode_and_verify(missing_indices: np.ndarray) -> PyTree:
            batch = self.decode_examples(missing_indices)
            if _hash_examples(batch) != [self.content_hashes[index] for index in missing_indices]:
                raise InputError(DATA_CHANGED_MESSAGE)
            return batch

        return self.cache.get_or_compute(indices, decode_and_verify)


def _is_finite(arrays: PyTree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays))


def _hash_examples(batch: PyTree) -> list[str]:
    """Return the content hash of each example of `batch`."""
    hashes_by_leaf = [map(hash_bytes, leaf) for leaf in jax.tree.leaves(batch)]
    return [hash_bytes("".join(leaf_hashes).encode()) for leaf_hashes in zip(*hashes_by_leaf, strict=True)]
