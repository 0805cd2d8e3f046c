"""Descriptions of an input type that run directories and exports store."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from flaxtune.core.paths import PyTree


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """One array of a decoded example, in a form that run.json can store.

    Attributes:
        path: the dict keys and tuple indices that lead to the array; empty if it is the whole example.
        dtype: the name of its NumPy dtype.
        shape: its shape, without a batch axis.
    """

    path: tuple[str | int, ...]
    dtype: str
    shape: tuple[int, ...]


class PreprocessScript(NamedTuple):
    """The `preprocess` function of an exported preprocess.py.

    Attributes:
        parameter: the name of its only parameter.
        docstring: its docstring.
        expression: the source code of its return value.
        functions: the flaxtune functions that `expression` calls, whose source is copied into the file.
    """

    parameter: str
    docstring: str
    expression: str
    functions: Sequence[Callable[..., Any]]


def flatten_example_spec(example_spec: PyTree) -> tuple[ArraySpec, ...]:
    """Return an `ArraySpec` for each leaf of a pytree of `jax.ShapeDtypeStruct`."""

    def convert_key(key: Any) -> str | int:
        if isinstance(key, jax.tree_util.SequenceKey):
            return key.idx
        return jax.tree_util.keystr((key,), simple=True)

    return tuple(
        ArraySpec(tuple(map(convert_key, path)), leaf.dtype.name, tuple(leaf.shape))
        for path, leaf in jax.tree.leaves_with_path(example_spec)
    )
