"""An NNX model split once into its graph definition, its stages, and its weights as nested dicts.

A stage is one of the submodules that a model applies in sequence.
"""

import functools
import hashlib
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from flaxtune.core.depth import get_natural_sort_key
from flaxtune.core.labels import LabelFn, Labels
from flaxtune.core.members import count_params, groups_in, label_tree, own_slices
from flaxtune.core.paths import PyTree
from flaxtune.errors import InputError
from flaxtune.heads.kernel_ridge import KernelHead
from flaxtune.models.provenance import get_child_names
from flaxtune.models.stages import get_stage, get_stage_names


class Weights(NamedTuple):
    """The variables of a model, as nested dicts.

    Attributes:
        params: the `nnx.Param` variables.
        stats: every other variable except the RNG state, which is derived from the seed and the step.
    """

    params: PyTree
    stats: PyTree


class ModelState(NamedTuple):
    """Everything that determines a model's outputs.

    Attributes:
        weights: the variables of all stages.
        kernel_head: if set, it replaces the last stage.
    """

    weights: Weights
    kernel_head: KernelHead | None = None


class StagedModel:
    """A model as a sequence of stages, with its parameter groups.

    Args:
        model: the module, which is not modified.
        labels: the label function that assigns each parameter to a group.
        children: the names of the model's direct submodules, in depth order. By default, read from `model`.
        sample_inputs: a batch with which to trace a custom module.
    """

    def __init__(
        self, model: nnx.Module, labels: LabelFn, children: tuple[str, ...] = (), sample_inputs: PyTree = None
    ):
        self._graphdef, weights, self.rng_state = split_module(model)
        self.initial_weights: Weights = jax.tree.map(np.asarray, weights)
        if isinstance(labels, Labels):  # later calls see only arrays, without their variable types
            labels = labels.resolve(nnx.state(model, nnx.Param))
        self.labels = labels
        self.sample_inputs = sample_inputs
        self.batch_stat_paths = {path for path, _ in nnx.to_flat_state(nnx.state(model, nnx.BatchStat))}
        self.children = children or get_child_names(model)
        self.label_tree = label_tree(labels, weights.params)
        self.stages = get_stage_names(model)
        self.stage_graphdefs = self._split_stages(self.create_module(self.initial_weights))
        if isinstance(labels, Labels):
            self.groups = labels.groups(weights.params)
        else:
            by_stage = (sorted(self.get_stage_groups(name), key=get_natural_sort_key) for name in self.stages)
            self.groups = tuple(dict.fromkeys(group for groups in by_stage for group in groups))

    def create_module(self, weights: Weights) -> Any:
        """Return a new module with `weights`, in evaluation mode."""
        module = nnx.merge(self._graphdef, *weights, self.rng_state)
        module.eval()
        return module

    def get_stage_groups(self, name: str) -> set[str]:
        """Return the groups that have parameters in the submodule at the path `name`."""
        return set(groups_in(get_subtree(self.label_tree, name)))

    @functools.cached_property
    def head_group(self) -> str | None:
        """The group that is exactly the last stage, if that stage is a linear layer with a bias."""
        *backbone_names, head_name = self.stages
        groups = self.get_stage_groups(head_name)
        extends_into_backbone = any(self.get_stage_groups(name) & groups for name in backbone_names)
        head = get_stage(self.create_module(self.initial_weights), head_name)
        head_params = get_subtree(self.initial_weights.params, head_name)
        is_linear = isinstance(head, nnx.Linear) and set(head_params) == {"kernel", "bias"}
        return groups.pop() if is_linear and len(groups) == 1 and not extends_into_backbone else None

    @property
    def label_texts(self) -> tuple[str, ...]:
        """The label of each parameter as a string, for cache keys and digests."""
        return tuple(map(str, jax.tree.leaves(self.label_tree)))

    def list_group_tensors(self, params: PyTree, group: str) -> list[np.ndarray]:
        """Return the arrays of `params` in `group`, which may be slices of stacked leaves."""
        return jax.tree.leaves(own_slices(jax.tree.map(np.asarray, params), self.label_tree, [group]))

    def count_parameters(self, groups: Collection[str]) -> int:
        """Return the number of parameters in `groups`."""
        return count_params(self.initial_weights.params, self.label_tree, groups)

    def compute_relative_change(self, params: PyTree, group: str) -> float:
        """Return the norm of the change in `group`, divided by the norm of its initial values."""
        squared_change = 0.0
        squared_norm = 0.0
        initial_tensors = self.list_group_tensors(self.initial_weights.params, group)
        for initial, current in zip(initial_tensors, self.list_group_tensors(params, group), strict=True):
            initial = initial.astype(np.float32, copy=False)
            squared_change += float(np.square(current.astype(np.float32, copy=False) - initial).sum())
            squared_norm += float(np.square(initial).sum())
        return (squared_change / (squared_norm or 1)) ** 0.5

    def _split_stages(self, module: nnx.Module) -> list[Any]:
        """Return the graph definition of each stage. Raises unless the stages partition the variables."""
        try:
            splits = [split_module(get_stage(module, name)) for name in self.stages]
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            raise InputError(f"`stages` must list paths of submodules, such as 'blocks/0': {error}") from None
        stage_weights = [weights for _, weights, _ in splits]
        if len(jax.tree.leaves(stage_weights)) != len(jax.tree.leaves(self.initial_weights)):
            raise InputError(
                f"Each variable of the model must be in exactly one of its stages {self.stages}. "
                "List the submodules that are missing, and make one stage of any that share weights."
            )
        return [graphdef for graphdef, _, _ in splits]


def split_module(module: nnx.Module) -> tuple[Any, Weights, PyTree]:
    """Return the graph definition, the weights and the RNG state of `module`."""
    graphdef, *states = nnx.split(module, nnx.Param, nnx.RngState, ...)
    params, rng_state, stats = map(nnx.to_pure_dict, states)
    return graphdef, Weights(params, stats), rng_state


def get_subtree(tree: PyTree, path: str) -> PyTree:
    """Return the part of a model's `tree` at a `path` such as "blocks/0", or {} if it has none."""
    for key in filter(None, path.split("/")):
        tree = tree.get(int(key) if key.isdigit() and key not in tree else key, {})
    return tree


def merge_trees(tree: PyTree, defaults: PyTree) -> PyTree:
    """Return `tree`, with each None replaced by the corresponding leaf of `defaults`."""
    return jax.tree.map(
        lambda leaf, default: default if leaf is None else leaf,
        tree,
        defaults,
        is_leaf=lambda node: node is None,
    )


def hash_arrays(tree: PyTree) -> str:
    """Return the SHA-256 digest of the bytes of all leaves."""
    hasher = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        hasher.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
