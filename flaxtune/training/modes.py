"""Which submodules of a model run in training mode during a phase."""

from collections.abc import Collection
from typing import Any

import jax
from flax import nnx

from flaxtune.core.stats import freeze_stats
from flaxtune.execution.staged_model import StagedModel, get_subtree
from flaxtune.training.frozen_stats import force_running_averages


def create_training_module(model: StagedModel, trainable_groups: Collection[str], batch_norm: str) -> Any:
    """Return a module in training mode, except for the submodules whose parameters are all frozen.

    A submodule without parameters, such as dropout, has the mode of its parent.
    """
    module = model.create_module(model.initial_weights)
    module.train()
    fixed_layers = {path[:-1] for path in model.batch_stat_paths if batch_norm == "fixed"}
    for path, submodule in nnx.iter_modules(module):
        groups = model.get_stage_groups("/".join(map(str, path)))
        if (groups and groups.isdisjoint(trainable_groups)) or (path and path in fixed_layers):
            submodule.eval()
    if batch_norm == "adapt":
        module.set_attributes(use_running_average=False, raise_if_not_found=False)
    else:
        freeze_stats(module, model.labels, trainable_groups if batch_norm == "auto" else ())
        force_running_averages(module, model, trainable_groups, batch_norm)
    return module


def count_frozen_stages(model: StagedModel, trainable_groups: Collection[str], batch_norm: str) -> int:
    """Return the number of leading stages that are a fixed function of the input during a phase."""
    if batch_norm == "adapt" and jax.tree.leaves(model.initial_weights.stats):
        return 0
    first_trainable_index = next(
        index
        for index, name in enumerate(model.stages)
        if model.get_stage_groups(name) & set(trainable_groups)
    )
    for index, name in enumerate(model.stages[:first_trainable_index]):
        if not model.get_stage_groups(name) and jax.tree.leaves(get_subtree(model.rng_state, name)):
            return index  # a stage that is only dropout stays in training mode
    return first_trainable_index
