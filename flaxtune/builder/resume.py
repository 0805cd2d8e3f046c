"""Overlaying what a run directory has recorded on the request that resumes or extends it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from flaxtune.builder.time_budget import is_unset
from flaxtune.config.schema import Config
from flaxtune.core.schedule import Schedule
from flaxtune.storage.identity import RunMismatchError
from flaxtune.storage.migrations import LegacyRun, apply_legacy_defaults
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.storage.schema import RunRecord


@dataclasses.dataclass(frozen=True)
class ResumeState:
    """The decisions of an earlier call that a resumed run keeps, whatever the machine or release today.

    Attributes:
        legacy: the same run, if it has an earlier format.
    """

    directory: RunDirectory
    record: RunRecord
    legacy: LegacyRun | None


def read_resume_state(directory: RunDirectory) -> ResumeState | None:
    """Return the state of the run in `directory`, or None if none has started there."""
    if not directory.has_run:
        return None
    return ResumeState(directory, directory.read_record(), directory.open_legacy_run())


def overlay_resume_state(config: Config, state: ResumeState, *, may_extend: bool) -> Config:
    """Return `config` with the recorded decisions. With `may_extend`, further epochs become `more_epochs`."""
    if state.legacy:
        config = apply_legacy_defaults(config, state.legacy)
    recorded_choices = state.record.time_budget_settings if config.minutes else {}
    overrides = {key: value for key, value in recorded_choices.items() if is_unset(config, key)}
    if may_extend and not overrides:
        overrides = _extend_epochs(config, state)
    if config.precision == "auto":
        overrides["precision"] = state.record.identity["precision"]
    return config.with_overrides(overrides)


def _extend_epochs(config: Config, state: ResumeState) -> dict[str, Any]:
    """Return the overrides that restate a request for more epochs as the recorded run plus `more_epochs`."""
    identity = state.record.identity
    recorded_phases = identity["schedule"]["phases"]
    scheduled_count = _sum_epochs([phase.get("epochs", 0) for phase in recorded_phases])
    requested_count = _get_requested_epochs(config)
    if any("steps" in phase for phase in recorded_phases) or scheduled_count is None:
        return {}
    if requested_count is None or requested_count <= scheduled_count:
        return {}
    more_epochs = identity.get("more_epochs", [])
    recorded_count = scheduled_count + sum(more_epochs)
    if requested_count < recorded_count:
        raise RunMismatchError(
            f"{state.directory.path} has {recorded_count} epochs already, and this asks for "
            f"{requested_count}. Ask for as many or more, or give another --out. Nothing was changed."
        )
    if requested_count > recorded_count:
        more_epochs = [*more_epochs, requested_count - recorded_count]
    return {"more_epochs": more_epochs, **_set_total_epochs(config, scheduled_count)}


def _sum_epochs(epoch_counts: Sequence[float]) -> int | None:
    """Return the total if it is an integer, allowing for the rounding of fractional epochs."""
    total = float(round(sum(epoch_counts), 6))
    return int(total) if total.is_integer() else None


def _get_requested_epochs(config: Config) -> int | None:
    if config.epochs is not None:
        return config.epochs
    if not isinstance(config.schedule, Schedule):
        epochs = config.schedule.options.get("epochs")
        return epochs if isinstance(epochs, int) else None
    phases = config.schedule.phases
    if any(phase.steps is not None for phase in phases):
        return None
    total = _sum_epochs([phase.epochs or 0 for phase in phases])
    return total and total + sum(config.more_epochs)


def _set_total_epochs(config: Config, epoch_count: int) -> Mapping[str, Any]:
    """Return the overrides that give the requested schedule `epoch_count` epochs in total."""
    schedule = config.schedule
    if not isinstance(schedule, Schedule):
        return {"schedule.epochs" if config.epochs is None else "epochs": epoch_count}
    *earlier_phases, last_phase = schedule.phases
    last_count = epoch_count - sum(phase.epochs or 0 for phase in earlier_phases)
    if last_phase.epochs and last_count > 0 and not math.isclose(last_count, last_phase.epochs):
        schedule = Schedule(
            [*earlier_phases, dataclasses.replace(last_phase, epochs=last_count)], schedule.curve
        )
    return {"schedule": schedule, "epochs": None}
