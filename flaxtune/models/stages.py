"""A model's stages: the submodules that compute its output when they are applied in order."""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from flaxtune.core.paths import PyTree

MAX_POOLED_FEATURES = 4096  # from one array; a wider one is subsampled


def get_stage_names(model: nnx.Module) -> tuple[str, ...]:
    """Return the paths of the stages, such as "blocks/0".

    A model that declares none is a single stage, whose path is the empty string.
    """
    names = getattr(model, "stages", None)
    # Many models use this attribute for a list of modules, which is not a declaration of paths.
    if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
        return tuple(names)
    return ("",)


def has_stages(model: nnx.Module) -> bool:
    """Return whether `model` declares its stages."""
    return any(get_stage_names(model))


def get_stage(model: nnx.Module, name: str) -> nnx.Module:
    """Return the submodule at the path `name`. The empty path is `model` itself."""
    module = model
    for key in filter(None, name.split("/")):
        module = module[int(key)] if key.isdigit() else getattr(module, key)  # type: ignore[index]
    return module


def run_stages(model: nnx.Module, names: Iterable[str], x: Array) -> Array:
    """Apply the stages `names` of `model` to `x`, in order."""
    for name in names:
        x = get_stage(model, name)(x)  # type: ignore[operator]
    return x


def apply_with_pooling(module: nnx.Module, x: PyTree) -> tuple[PyTree, Array]:
    """Return a stage's output and its pooled features, (batch, features).

    A stage can override the default, `pool_features`, with a method `with_summary` that returns both.
    """
    if hasattr(module, "with_summary"):
        return module.with_summary(x)
    output = module(x)  # type: ignore[operator]
    return output, pool_features(output)


def pool_features(output: PyTree) -> Array:
    """Average each floating-point leaf over all axes except the first and last, and concatenate the results.

    The result is float32, (batch, features). Without such a leaf, it is one column of zeros.
    """
    leaves = jax.tree.leaves(output)
    means = []
    for leaf in leaves:
        if leaf.ndim > 1 and jnp.issubdtype(leaf.dtype, jnp.floating):
            step = math.ceil(leaf.shape[-1] / MAX_POOLED_FEATURES)
            means.append(leaf.mean(tuple(range(1, leaf.ndim - 1)), jnp.float32)[:, ::step])
    return jnp.concatenate(means, axis=1) if means else jnp.zeros((leaves[0].shape[0], 1))


def get_linear_head(model: nnx.Module) -> nnx.Linear | None:
    """Return the last stage (without stages, the child `head`) if it is an `nnx.Linear`, or else None."""
    last_stage_name = get_stage_names(model)[-1]
    try:
        head = get_stage(model, last_stage_name or "head")
    except (AttributeError, IndexError, KeyError, TypeError):  # the trainer reports an invalid `stages`
        return None
    return head if isinstance(head, nnx.Linear) else None
