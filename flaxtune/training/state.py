"""The state that changes during a run."""

import dataclasses

from flaxtune.core.paths import PyTree
from flaxtune.execution.staged_model import Weights
from flaxtune.heads.kernel_ridge import KernelHead
from flaxtune.storage.progress import TrainingProgress


@dataclasses.dataclass
class TrainState:
    """The content of a checkpoint.

    Attributes:
        optimizer: the Optax state, during the phases that take gradient steps.
        average: the state of the moving average of the trainable weights, during a phase.
        kernel_head: replaces the last stage until the next phase starts.
    """

    weights: Weights
    optimizer: PyTree | None
    progress: TrainingProgress
    average: PyTree | None = None
    kernel_head: KernelHead | None = None
