"""The state that a run starts or resumes from."""

from pathlib import Path

import jax

from flaxtune.core.members import other_leaves
from flaxtune.errors import InputError
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import StagedModel, Weights, merge_trees
from flaxtune.storage.checkpoints import Checkpoints
from flaxtune.storage.progress import TrainingProgress
from flaxtune.system.console import Console
from flaxtune.training.data import TrainingData
from flaxtune.training.plan import TrainingPlan
from flaxtune.training.state import TrainState
from flaxtune.training.train_step import TrainStep


def open_checkpoints(model: StagedModel, plan: TrainingPlan, directory: Path) -> Checkpoints:
    """Return the checkpoints in `directory`, which store once the parameters that no phase trains."""
    trainable_groups = {group for phase in plan.phases for group in phase.groups}
    frozen_params = other_leaves(model.initial_weights.params, model.label_tree, trainable_groups)
    return Checkpoints(directory, Weights(frozen_params, None))


def restore_train_state(
    data: TrainingData, runner: StageRunner, plan: TrainingPlan, checkpoints: Checkpoints, console: Console
) -> TrainState:
    """Return the state in the newest valid checkpoint, or else the initial state, on the devices."""
    progress, error_messages = checkpoints.recover_progress()
    for message in error_messages:
        console.print_message(f"{message} The run continues without it.")
    state = TrainState(runner.model.initial_weights, None, progress or TrainingProgress())
    if progress:
        state.weights = checkpoints.restore(progress.checkpoint_name, "model", state.weights)
        state.kernel_head = checkpoints.read_kernel_head(progress.checkpoint_name)
        if progress.optimizer_phase is not None:
            step = TrainStep(data, runner, plan, progress.optimizer_phase)
            _restore_optimizer_and_average(step, state, checkpoints, console)
        console.print_message(f"Resuming after {progress.epoch} epochs, at step {progress.step}.")
    arrays = (state.weights, state.optimizer, state.average)
    state.weights, state.optimizer, state.average = runner.sharding_policy.put_global(arrays)
    return state


def _restore_optimizer_and_average(
    step: TrainStep, state: TrainState, checkpoints: Checkpoints, console: Console
) -> None:
    name = state.progress.checkpoint_name
    params = state.weights.params
    trainable_params = step.select_trainable(params)
    optimizer_spec, average_spec = step.get_state_specs()
    # Within a phase the saved model is the average, and the part "average" has the current weights.
    if average_spec is not None and state.progress.phase_step:
        state.average, current_params = checkpoints.restore(name, "average", (average_spec, trainable_params))
        state.weights = state.weights._replace(params=merge_trees(current_params, params))
    try:
        state.optimizer = checkpoints.restore(name, "optimizer", optimizer_spec)
    except InputError:
        if all(leaf.itemsize > 2 for leaf in jax.tree.leaves(trainable_params)):
            raise
        console.print_message(
            "Format 1 stored no float32 copy of half-precision weights, so the optimizer state is reset."
        )
        state.progress.optimizer_phase = None
