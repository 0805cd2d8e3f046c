"""The input type for texts, which are encoded with the model's tokenizer."""

import dataclasses
import functools
import itertools
import logging
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from flaxtune.config.schema import Config
from flaxtune.data.example import Example, Source
from flaxtune.data.row_cache import Allowance
from flaxtune.data.scan import Hosts, ProgressCallback, collect_error, hash_bytes, raise_collected_errors
from flaxtune.data.sources.prediction_texts import iterate_named_texts
from flaxtune.data.splitting.split import Dataset
from flaxtune.errors import InputError
from flaxtune.inputs.base import Inputs
from flaxtune.inputs.specs import PreprocessScript
from flaxtune.inputs.tokenization import TextEncoder, TokenizedText, add_preprocessing, load_tokenizer

# A text is padded to the next of these lengths, each of which is compiled separately.
_LONG_LENGTHS = [factor << shift for shift in range(8, 18) for factor in (2, 3)]  # 512, 768, 1024, ...
LENGTH_BUCKETS = np.array([8, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, *_LONG_LENGTHS])
COARSE_LENGTH_BUCKETS = np.array([16, 32, 64, 96, 128, 192, 256, 384, *_LONG_LENGTHS])
_CHUNK_SIZE = 1024  # enough texts for each length bucket to fill a batch
# The fraction of texts that may be mostly unknown tokens: real data has a few, such as a lone emoji.
MAX_UNKNOWN_FRACTION = 0.1
MAX_UNKNOWN_FRACTION_IN_EVALUATION = 0.5  # a small split of accepted data can exceed the training limit
MAX_SAMPLE_LENGTH = 512  # attention over the 8,192 tokens of a long-context model takes gigabytes
_ONNX_TOKENIZER_FILE = "tokenizer.json"

_logger = logging.getLogger("flaxtune")

TokenBatch = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Texts(Inputs):
    """Texts, which the model receives as a dict of `input_ids` and `attention_mask`, padded on the right.

    Attributes:
        tokenizer: the content of a tokenizer.json.
        max_tokens: the number of tokens to which a text is truncated.
        column: the column that holds the texts in a table passed to `predict`.
        prompt: a prefix for every text.
        noise_length: the maximum length in `create_sample_batch`, or None for `max_tokens`. It is stored,
            because a run records the model's outputs for that batch.
    """

    name = "texts"
    setting_names = ("max_tokens",)
    varies_in_length = True
    native_format = "sentence-transformers"

    tokenizer: str = dataclasses.field(default="", repr=False)
    max_tokens: int = 512
    column: str = "text"
    prompt: str = ""
    noise_length: int | None = None

    def configure(self, config: Config, source: Source) -> Self:
        """Return a copy with the `max_tokens` and the text column of `config`."""
        max_tokens = config.max_tokens or self.max_tokens
        if max_tokens > self.max_tokens:
            raise InputError(f"max_tokens is {max_tokens}, but this model accepts at most {self.max_tokens}.")
        return dataclasses.replace(self, max_tokens=max_tokens, column=config.reading.text_column or "text")

    @property
    def text_column(self) -> str:
        """The name of the table column that holds the texts."""
        return self.column

    def get_example_spec(self, example: Example | None = None) -> TokenBatch:
        """Return the spec of a text that is padded to `max_tokens`."""
        shape = (self.max_tokens,)
        return {
            "input_ids": jax.ShapeDtypeStruct(shape, np.int32),
            "attention_mask": jax.ShapeDtypeStruct(shape, np.bool_),
        }

    def scan_examples(
        self,
        examples: Sequence[Example],
        allowance: Allowance,
        cache_count: int,
        progress: ProgressCallback | None,
        hosts: Hosts,
    ) -> "_ScannedTexts":
        """Validate, tokenize and hash every text. All tokens stay in memory, on every host."""
        locations = [f"Example {example.name}" for example in examples]
        texts = _strip_and_validate(locations, [example.read_content() for example in examples])
        tokenized_texts: list[TokenizedText] = []
        for chunk in itertools.batched(texts, _CHUNK_SIZE):
            tokenized_texts += self._encoder.encode(chunk)
            if progress:
                progress(len(tokenized_texts), len(texts))
        return _ScannedTexts(self, tokenized_texts, list(map(_hash_text, texts)))

    def fit_to_dataset(self, dataset: Dataset, parent_inputs: Self | None) -> tuple[Self, Dataset]:
        """Add notes on truncated texts and unknown tokens to `dataset`. Texts have nothing to fit."""
        assert isinstance(dataset.scan, _ScannedTexts)
        notes = list(dataset.notes)
        if truncated_count := sum(text.is_truncated for text in dataset.scan.texts):
            notes.append(
                f"{truncated_count:,} of the {len(dataset.rows):,} texts are truncated to their first "
                f"{self.max_tokens} tokens."
            )
        notes += _check_unknown_tokens(dataset, MAX_UNKNOWN_FRACTION)
        return self, dataclasses.replace(dataset, notes=notes)

    def check_compatible(self, dataset: Dataset) -> None:
        """Raise an InputError if too many texts of `dataset` are mostly unknown tokens."""
        _check_unknown_tokens(dataset, MAX_UNKNOWN_FRACTION_IN_EVALUATION)

    def iterate_batches(self, data: Any, batch_size: int) -> Iterator[tuple[list[str], TokenBatch]]:
        """Yield the names and the tokens of the texts in `data`.

        `batch_size` is ignored, because the caller divides each large chunk by length.
        """
        for chunk in itertools.batched(enumerate(iterate_named_texts(data, self.column)), _CHUNK_SIZE):
            paths = [path for _, (path, _) in chunk]  # None unless the text is a file's content
            locations = [path or f"Text {index}" for index, (path, _) in chunk]
            texts = _strip_and_validate(locations, [text for _, (_, text) in chunk])
            names = [path or text for path, text in zip(paths, texts, strict=True)]
            tokenized_texts = list(self._encoder.encode(texts))
            if unknown_count := sum(text.is_mostly_unknown for text in tokenized_texts):
                _logger.warning(_describe_unknown_tokens(unknown_count, len(texts)))
            yield names, self.pad_tokens([text.ids for text in tokenized_texts])

    def pad_tokens(self, token_ids: Sequence[Any]) -> TokenBatch:
        """Return a batch of the sequences `token_ids`, padded to the length bucket of the longest."""
        token_counts = np.array(list(map(len, token_ids)))
        mask = np.arange(self._round_up_lengths(token_counts).max()) < token_counts[:, None]
        input_ids = np.zeros(mask.shape, np.int32)
        input_ids[mask] = np.concatenate(token_ids)
        return {"input_ids": input_ids, "attention_mask": mask}

    def get_padded_lengths(self, batch: TokenBatch) -> np.ndarray:
        """Return the token count of each text of `batch`, rounded up to `LENGTH_BUCKETS`."""
        return self._round_up_lengths(batch["attention_mask"].sum(1))

    def coarsen_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Return `lengths` rounded up to `COARSE_LENGTH_BUCKETS`."""
        return self._round_up_lengths(lengths, COARSE_LENGTH_BUCKETS)

    def prepare(self, batch: TokenBatch, draws: jax.Array, dtype: DTypeLike) -> TokenBatch:
        """Cast the attention mask to `dtype`. Texts are not augmented."""
        return batch | {"attention_mask": batch["attention_mask"].astype(dtype)}

    def create_sample_batch(self, example_spec: TokenBatch) -> TokenBatch:
        """Return two fixed token sequences of at most `noise_length` tokens."""
        shape = (min(self.max_tokens, self.noise_length or self.max_tokens),)
        truncated_spec = {name: leaf.update(shape=shape) for name, leaf in example_spec.items()}
        return super().create_sample_batch(truncated_spec)

    def create_tokenizer(self) -> Any:
        """Return a tokenizer that gives the model's tokens for a raw text, without padding."""
        tokenizer_json = add_preprocessing(self.tokenizer, self.prompt, prepend_prompt=True)
        return load_tokenizer(tokenizer_json, self.max_tokens)

    @property
    def matches_native_preprocessing(self) -> bool:
        """Whether sentence-transformers preprocesses texts exactly as these inputs do."""
        return type(self) is Texts  # a subclass may prepare its batches differently

    def create_export_batch(self) -> TokenBatch:
        """Return the tokens of three texts of different lengths."""
        texts = ["Yes.", "Is this a short text?", "It is one of three, " * 4]
        # Not `iterate_batches`, which would warn about these texts if the vocabulary lacks English.
        return self.pad_tokens([text.ids for text in self._encoder.encode(map(str.strip, texts))])

    def get_onnx_inputs(self, batch: TokenBatch) -> dict[str, np.ndarray]:
        """Return the arrays of `batch` as int64, the dtype that tokenizers return."""
        return {name: array.astype(np.int64) for name, array in super().get_onnx_inputs(batch).items()}

    def create_onnx_files(self) -> dict[str, bytes]:
        """Return a tokenizer.json that includes the preprocessing, truncation and padding."""
        tokenizer = self.create_tokenizer()
        tokenizer.enable_padding()
        return {_ONNX_TOKENIZER_FILE: tokenizer.to_str().encode()}

    def create_onnx_script(self) -> PreprocessScript:
        """Return a function that calls `tokenize_texts` with the exported tokenizer."""
        return PreprocessScript(
            parameter="texts",
            docstring="Return the inputs of model.onnx. `texts` is a list of strings.",
            expression=f"tokenize_texts(texts, Path(__file__).resolve().with_name({_ONNX_TOKENIZER_FILE!r}))",
            functions=[tokenize_texts],
        )

    def __str__(self) -> str:
        return f"up to {self.max_tokens} tokens"

    @property
    def feature_key(self) -> str:
        """The hash of the tokenizer, `max_tokens` and any prompt, as text."""
        return f"{hash_bytes(self.tokenizer.encode())} {self.max_tokens}{self.prompt and f' {self.prompt!r}'}"

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved `max_tokens`."""
        return {"max_tokens": self.max_tokens}

    def _round_up_lengths(self, lengths: np.ndarray, buckets: np.ndarray = LENGTH_BUCKETS) -> np.ndarray:
        """Round each length up to the next of `buckets`, or to `max_tokens` if that is smaller."""
        allowed_lengths = np.append(buckets[self.max_tokens > buckets], self.max_tokens)
        return allowed_lengths[allowed_lengths.searchsorted(lengths)]

    @functools.cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.max_tokens, self.prompt)


@dataclasses.dataclass(frozen=True, eq=False)
class _ScannedTexts:
    """The `ScannedExamples` of `Texts`."""

    inputs: Texts
    texts: list[TokenizedText]
    content_hashes: list[str]
    fingerprints: None = None

    def get_batch(self, indices: np.ndarray) -> TokenBatch:
        """Return the padded tokens of the texts at `indices`."""
        return self.inputs.pad_tokens([self.texts[index].ids for index in indices])


def tokenize_texts(texts: str | Sequence[str], tokenizer_path: Path) -> dict[str, np.ndarray]:
    """Tokenize one text or several. The tokenizer strips, prompts, truncates and pads them."""
    texts = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"texts[{index}] is {text!r:.80}; it must be a string that is not blank.")
    encodings = _load_tokenizer_file(tokenizer_path).encode_batch(texts)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
    }


@functools.cache
def _load_tokenizer_file(path: Path) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(path))


def _check_unknown_tokens(dataset: Dataset, max_fraction: float) -> list[str]:
    """Return a note on the texts that are mostly unknown tokens, or raise if they exceed `max_fraction`."""
    assert isinstance(dataset.scan, _ScannedTexts)
    texts = dataset.scan.texts
    names = [row.example.name for row in dataset.rows if texts[row.scan_index].is_mostly_unknown]
    if not names:
        return []
    message = f"{_describe_unknown_tokens(len(names), len(dataset.rows))} One such example: {names[0]}"
    if len(names) > max_fraction * len(dataset.rows):
        raise InputError(message)
    return [message]


def _describe_unknown_tokens(unknown_count: int, text_count: int) -> str:
    return (
        f"{unknown_count:,} of the {text_count:,} texts are mostly unknown tokens to this model's tokenizer. "
        "Train a model whose vocabulary covers them, such as "
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 for other languages, or "
        "FacebookAI/roberta-base for symbols."
    )


def _strip_and_validate(locations: Sequence[str], values: Sequence[Any]) -> list[str]:
    """Return the stripped texts, or raise one error that names the location of every invalid value."""

    def strip_text(value: Any) -> str:
        if not isinstance(value, str):
            raise InputError(f"this model reads text, and this is a {type(value).__name__}")
        if not value.strip():
            raise InputError("it is empty")
        value.encode()  # raises for an unpaired surrogate
        return value.strip()

    errors: list[str] = []
    texts = [
        collect_error(strip_text, value, location, errors)
        for location, value in zip(locations, values, strict=True)
    ]
    raise_collected_errors(errors, "Correct or remove each of them.", "text")
    return texts


def _hash_text(text: str) -> str:
    """Return a content hash that is equal for texts that differ only in case or whitespace."""
    return hash_bytes(" ".join(unicodedata.normalize("NFKC", text).casefold().split()).encode())
