"""The counters and history that a checkpoint stores beside its arrays."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from flaxtune.tasks.metrics.metric import Metric

EpochRecord = dict[str, Any]  # a line of metrics.jsonl


def format_checkpoint_name(record_count: int, epoch_step: int = 0) -> str:
    """Return a name that sorts by age: the number of epoch records, then the steps into the next epoch."""
    return f"{record_count:05d}-{epoch_step:07d}"


class EpochTotals(NamedTuple):
    """The running sums of an epoch. They are stored as a list, in this order."""

    loss_sum: float = 0.0
    correct_count: float = 0.0
    example_count: int = 0


@dataclasses.dataclass
class TrainingProgress:
    """The position of a run: everything that resuming needs, except the arrays.

    Attributes:
        phase: the index of the current phase.
        epoch: the number of completed epochs.
        step: the number of completed steps. `phase_step` and `epoch_step` count within a phase and a pass.
        optimizer_phase: the phase that the optimizer state belongs to, if there is such a state.
        totals: the sums of the current epoch.
        loss_weight: the divisor of the epoch's summed loss, if that is not its example count.
        first_loss: the magnitude of the first step's loss, against which divergence is detected.
        peak_memory: the largest memory use of a step on one device, in bytes.
    """

    phase: int = 0
    epoch: int = 0
    step: int = 0
    phase_step: int = 0
    epoch_step: int = 0
    optimizer_phase: int | None = None
    totals: EpochTotals = dataclasses.field(default_factory=EpochTotals)
    loss_weight: float | None = None
    first_loss: float | None = None
    seconds: float = 0.0
    flops: float = 0.0
    peak_memory: int = 0
    history: list[EpochRecord] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.totals = EpochTotals(*self.totals)  # JSON has no named tuples

    @property
    def checkpoint_name(self) -> str:
        """The name of the checkpoint at this position."""
        return format_checkpoint_name(len(self.history), self.epoch_step)

    def get_phase_records(self, phase: int) -> list[EpochRecord]:
        """Return the records of the phase with the index `phase`."""
        return [record for record in self.history if record["phase"] == phase]

    def find_best_checkpoint(self, metric: Metric, names: Collection[str]) -> tuple[str, EpochRecord] | None:
        """Return the name and record of the best of the checkpoints `names` that ended an epoch.

        The latest checkpoint wins a tie on the validation `metric`.
        """
        records = {format_checkpoint_name(count): record for count, record in enumerate(self.history, 1)}
        best_name = max(
            (name for name in records if name in names),
            key=lambda name: (metric.merit(records[name][f"val_{metric.name}"]), name),
            default=None,
        )
        return None if best_name is None else (best_name, records[best_name])
