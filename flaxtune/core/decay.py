"""The weight decay mask."""

import jax
import numpy as np

from flaxtune.core.labels import LabelFn
from flaxtune.core.members import label_tree
from flaxtune.core.paths import Keys, PyTree, flatten_with_keys, unbox
from flaxtune.core.slices import StackedLabel


def decay_mask(params: PyTree, labels: LabelFn | None = None) -> PyTree:
    """Return a weight decay mask that selects kernels and embeddings, for the `mask` of `optax.adamw`.

    A leaf is excluded if it has fewer than two axes or is named "bias" or "scale". The names matter because
    attention biases and the normalization parameters of scanned layers have two or more axes.

    Args:
        params: the parameters.
        labels: a label function with `stacked` patterns, so that the layer axis is not counted. It is not
            needed inside the `factory` of `optimizer` or `scheduled`, where the mask is applied per layer.

    Returns:
        A pytree with the structure of `params` and a bool for each leaf.

    >>> decay_mask({"kernel": np.ones((2, 2)), "bias": np.ones((2, 2)), "gain": np.ones(2)})
    {'bias': False, 'gain': False, 'kernel': True}
    """
    paths, leaves, treedef = flatten_with_keys(params)
    leaf_labels = [None] * len(leaves) if labels is None else jax.tree.leaves(label_tree(labels, params))
    return treedef.unflatten(
        is_weight_matrix(keys, np.ndim(unbox(leaf)) - isinstance(label, StackedLabel))
        for keys, leaf, label in zip(paths, leaves, leaf_labels, strict=True)
    )


def is_weight_matrix(keys: Keys, ndim: int) -> bool:
    """Return whether a tensor with the path `keys` and `ndim` axes is a kernel or an embedding."""
    return ndim > 1 and keys[-1:] not in [("bias",), ("scale",)]
