"""The starting model of a run: its head, its adapters and its groups."""

from typing import Any

import numpy as np
from flax import nnx

from flaxtune.builder.groups import make_default_labels, order_user_groups
from flaxtune.builder.resolve import ResolvedRun
from flaxtune.config.schema import Config
from flaxtune.core.labels import LabelFn, by_depth, by_path
from flaxtune.core.paths import PyTree
from flaxtune.errors import InputError
from flaxtune.execution.staged_model import StagedModel
from flaxtune.models.adapters import add_adapter_group, add_adapters
from flaxtune.models.pretrained import list_parameterized_stages, replace_head
from flaxtune.models.provenance import get_child_names
from flaxtune.models.stages import get_linear_head
from flaxtune.tasks.base import Task


def build_starting_model(run: ResolvedRun, example_spec: PyTree) -> StagedModel:
    """Load the starting weights, adapt the head to the task, and label the parameters.

    Args:
        run: the resolved request.
        example_spec: the shapes and dtypes of one decoded example, to trace a custom module with.
    """
    config = run.request.config
    model = run.model_source.load_model(run.model_spec)
    _adapt_head(model, run)
    is_custom = run.model_source.is_custom
    # Only the caller's own instance still has its attributes in the order of their definition.
    original_model = run.request.objects.model if is_custom else model
    sample_inputs = run.model_spec.inputs.create_sample_batch(example_spec) if is_custom else None
    user_labels = run.request.objects.labels or _parse_groups(config)
    if run.legacy:  # formats 1 to 3 took the groups from attribute order
        default_labels = by_depth(list_parameterized_stages(original_model))
    else:
        default_labels = make_default_labels(model, sample_inputs, None if user_labels else config.schedule)
    labels = user_labels or default_labels
    if run.model_spec.lora:
        add_adapters(model, run.model_spec.lora, config.seed)
        labels = add_adapter_group(labels, model)
    staged_model = StagedModel(model, labels, get_child_names(original_model), sample_inputs)
    if run.legacy:
        staged_model.groups = tuple(staged_model.groups)
    elif user_labels:
        staged_model.groups = order_user_groups(staged_model, default_labels)
    return staged_model


def _adapt_head(model: nnx.Module, run: ResolvedRun) -> None:
    """Give `model` a head with the task's outputs, in place. It keeps the rows that a parent run trained."""
    config = run.request.config
    task = run.model_spec.task
    parent = run.model_source.parent
    old_head = nnx.clone(get_linear_head(model))
    if not run.model_source.is_custom:
        if not task.outputs:
            raise InputError(
                "A pretrained model needs a task with named outputs, for which it gets a new head."
            )
        replace_head(model, len(task.outputs), config.dropout, config.seed)
    parent_task = parent.get_matching_task(task) if parent else None
    if parent_task and parent_task.outputs and old_head:
        keep_new_rows = not (run.model_source.is_custom or config.keep_head)
        _copy_head_rows(
            get_linear_head(model), old_head, parent_task.outputs, task, keep_new_rows=keep_new_rows
        )


def _copy_head_rows(
    head: Any, old_head: nnx.Linear, old_outputs: tuple[str, ...], task: Task, *, keep_new_rows: bool
) -> None:
    """Copy rows by output name. A new output keeps its row if `keep_new_rows`, or else gets the task's."""
    for attribute in ("kernel", "bias"):
        if getattr(old_head, attribute) is None:
            continue
        old_values = np.asarray(getattr(old_head, attribute)[...])
        if keep_new_rows:
            values = np.array(getattr(head, attribute)[...])
        else:
            values = np.stack([task.init_head_row(old_values)] * len(task.outputs), axis=-1)
        for index, name in enumerate(task.outputs):
            if name in old_outputs:
                values[..., index] = old_values[..., old_outputs.index(name)]
        setattr(head, attribute, nnx.Param(values))
    head.out_features = len(task.outputs)


def _parse_groups(config: Config) -> LabelFn | None:
    if config.groups is None:
        return None
    return by_depth(config.groups) if isinstance(config.groups, list) else by_path(config.groups)
