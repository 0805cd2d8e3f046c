"""The examples of a run, with their task and targets.

A parent run is the earlier run whose weights this run starts from.
Exemplars are the head's input features for a few examples of each class, stored for a later run.
"""

import dataclasses

import numpy as np

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import take_rows
from flaxtune.data.splitting.split import Dataset
from flaxtune.execution.host_sharding import HostSharding
from flaxtune.inputs.base import Inputs
from flaxtune.tasks.base import Task
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.exemplars import ReplayExemplars

_LENGTH_BATCH_SIZE = 4096


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """What the starting model inherits from its parent runs.

    Attributes:
        is_trained_output: [outputs] booleans, true where the head already has trained weights.
        train_count: the number of examples that the parent runs trained on.
    """

    is_trained_output: np.ndarray
    train_count: int
    calibration: Calibration | None
    exemplars: ReplayExemplars | None

    @property
    def has_new_outputs(self) -> bool:
        """Whether the head has outputs that no parent run trained."""
        return not self.is_trained_output.all()


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingData:
    """What a run trains and evaluates on.

    Attributes:
        targets: a row for each example of `dataset`.
        lengths: the padded sequence length of each example in the frozen stages, or 0 for a fixed shape.
        host_sharding: assigns the examples to batches and hosts.
    """

    dataset: Dataset
    task: Task
    targets: PyTree
    lengths: np.ndarray
    host_sharding: HostSharding
    warm_start: WarmStart | None = None

    def get_indices(self, split: str) -> np.ndarray:
        """Return the dataset indices of `split`."""
        return self.dataset.splits[split]

    def get_targets(self, split: str) -> PyTree:
        """Return the targets of `split`."""
        return take_rows(self.targets, self.get_indices(split))


def compute_example_lengths(dataset: Dataset, inputs: Inputs) -> np.ndarray:
    """Return the padded sequence length of each example, or zeros for inputs of a fixed shape."""
    example_count = len(dataset.rows)
    if not inputs.varies_in_length:
        return np.zeros(example_count, int)
    batches = np.split(np.arange(example_count), range(_LENGTH_BATCH_SIZE, example_count, _LENGTH_BATCH_SIZE))
    return np.concatenate([inputs.get_padded_lengths(dataset.get_batch(indices)) for indices in batches])
