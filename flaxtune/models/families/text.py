"""The base class of text model families, and the stages that they share."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from flaxtune.errors import InputError
from flaxtune.models.families.base import Family, check_dimensions
from flaxtune.models.pooling import Projection, ProjectionSpec, average_tokens, normalize_rows, pool_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextFamily(Family):
    """A text encoder, followed by the pooling that its sentence-transformers config specifies.

    The model that `build` returns takes a dict of `input_ids` and `attention_mask`, both (batch, tokens).
    Its encoder stages return `Tokens`. Its last two stages are `pool`, a `SentencePooling`, and `head`, a
    `Head` with `feature_count` inputs. `from_transformers` leaves the fields below at their defaults, and
    the loader sets them from the model's sentence-transformers files.

    Attributes:
        pooling: a key of `POOLING_FLAGS`, or several, whose results are concatenated.
        normalize: whether the embedding is scaled to unit L2 norm, after any projections.
        projections: the Dense modules that follow the pooling.
        truncate_dim: the number of leading embedding dimensions that the head reads; None for all.
        prompt_length: the number of leading tokens that pooling excludes.
    """

    pooling: str | tuple[str, ...] = "mean"
    normalize: bool = False
    projections: tuple[ProjectionSpec, ...] = ()
    truncate_dim: int | None = None
    prompt_length: int = 0

    def __post_init__(self) -> None:
        check_dimensions(self, *self.embedding_widths, self.feature_count)
        for spec, input_width in zip(self.projections, self.embedding_widths, strict=False):
            if spec.in_features != input_width:
                raise InputError(f"a Dense module has in_features={spec.in_features}, not {input_width}.")

    @property
    @abc.abstractmethod
    def hidden_size(self) -> int:
        """The width of the encoder's output for each token."""

    @property
    @abc.abstractmethod
    def max_sequence_length(self) -> int:
        """The maximum number of tokens that the encoder accepts."""

    @property
    def pad_token_id(self) -> int:
        """The ID of the padding token in the tokenizer's vocabulary."""
        return 0

    @property
    def pooling_modes(self) -> tuple[str, ...]:
        """`pooling` as a tuple."""
        return (self.pooling,) if isinstance(self.pooling, str) else self.pooling

    @property
    def embedding_widths(self) -> list[int]:
        """The width of the embedding after pooling, and after each projection."""
        pooled_width = self.hidden_size * len(self.pooling_modes)
        return [pooled_width, *(spec.out_features for spec in self.projections)]

    @property
    def feature_count(self) -> int:
        """The number of features that the head reads."""
        width = self.embedding_widths[-1]
        return min(width, self.truncate_dim or width)

    def to_transformers(self) -> dict[str, Any]:
        """Return the encoder's config.json. Raise `InputError` if transformers cannot load the encoder."""
        raise InputError(
            f"transformers has no architecture of the family {self.name!r}. Export it with --format onnx."
        )


class Tokens(NamedTuple):
    """The output of an encoder stage.

    Attributes:
        values: the hidden states, (batch, tokens, width).
        mask: (batch, tokens), true for a real token and false for padding.
    """

    values: Array
    mask: Array


class TokenStage(nnx.Module):
    """A stage that returns `Tokens`, and whose pooled features exclude the padding."""

    def with_summary(self, x: Any) -> tuple[Tokens, Array]:
        """Return the stage's output, and its (batch, width) mean over the real tokens."""
        tokens = self(x)  # type: ignore[operator]
        return tokens, average_tokens(tokens.values, tokens.mask)


class SentencePooling(nnx.Module):
    """The stage that maps `Tokens` to float32 sentence embeddings of shape (batch, feature_count)."""

    def __init__(self, architecture: TextFamily) -> None:
        self.modes = architecture.pooling_modes
        self.prompt_length = architecture.prompt_length
        self.projections = nnx.List([Projection(spec) for spec in architecture.projections])
        self.normalised = architecture.normalize
        self.feature_count = architecture.feature_count

    def __call__(self, tokens: Tokens) -> Array:
        pooled = [pool_tokens(tokens.values, tokens.mask, mode, self.prompt_length) for mode in self.modes]
        x = jnp.concatenate(pooled, axis=1)
        for projection in self.projections:
            x = projection(x)
        if self.normalised:
            x = normalize_rows(x)
        return x[:, : self.feature_count]
