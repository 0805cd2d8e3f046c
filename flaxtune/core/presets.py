"""Fine-tuning presets: functions from the groups, ordered from the input to the head, to a `Schedule`.

They share these arguments:

- `epochs`: the total number of epochs of gradient steps, so that presets are comparable at equal step counts.
  With `epochs=1`, the phases split the steps of that epoch.
- `lr`: the peak learning rate. Defaults to 0.001, or to 0.035 with `relative=True`.
- `relative`: whether each tensor's learning rate is multiplied by its scale (its root mean square).
- `warmup`: the fraction of the steps used for linear warmup, which is followed by linear decay.
- `solve`: whether to first fit the head directly, without gradient steps. `fine_tune` supports this, and
  `scheduled` does not.
- `head`: the group or groups that form the head, at any position in `groups`. Defaults to the last group.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from flaxtune.core.checks import check_count, check_number
from flaxtune.core.curves import WarmupLinear
from flaxtune.core.depth import DepthLevels, GroupNames, check_group_sequence, select_groups
from flaxtune.core.rates import discriminative_rates
from flaxtune.core.schedule import Phase, Plateau, Schedule
from flaxtune.errors import InputError

__all__ = [
    "auto",
    "default",
    "discriminative",
    "freeze_out",
    "full",
    "gradual_unfreeze",
    "linear_probe",
    "lora",
    "lp_ft",
    "quick",
    "surgical",
]

DEFAULT_LR = 1e-3
DEFAULT_RELATIVE_LR = 0.035
ADAPTER_GROUP = "adapters"
MAX_PHASES_IN_ONE_EPOCH = 4  # each phase compiles a separate train step


def default(
    groups: Sequence[str],
    *,
    epochs: int = 2,
    lr: float | None = None,
    top: float = 0.4,
    relative: bool = True,
    warmup: float = 0.15,
    solve: bool = True,
    head: GroupNames | None = None,
) -> Schedule:
    """Fit the head, then fine-tune the last groups with relative learning rates.

    `top` is the fraction of the groups to fine-tune, counted from the head. At least two are fine-tuned.

    >>> [list(phase.rates) for phase in default(["stem", "l1", "l2", "l3", "l4", "head"]).phases]
    [['head'], ['l3', 'l4', 'head']]
    """
    depth = DepthLevels.from_groups(groups, head)
    top = check_number("top", top, positive=True)
    level_count = max(2, math.ceil(round(top * len(depth), 6)))
    return _build_uniform_schedule(
        depth, depth.get_last_groups(level_count), epochs, lr, relative, warmup, solve
    )


def quick(groups: Sequence[str], *, head: GroupNames | None = None) -> Schedule:
    """Fit a kernel ridge head in one pass over the data, with no gradient steps. Requires `fine_tune`.

    >>> quick(["body", "head"]).phases
    (Phase({'head': 0.0}, solve=True, wide=True),)
    """
    head_groups = DepthLevels.from_groups(groups, head).get_last_groups(1)
    return Schedule([Phase(dict.fromkeys(head_groups, 0), solve=True, wide=True)])


def auto(
    groups: Sequence[str],
    *,
    epochs: int = 2,
    lr: float | None = None,
    top: float = 0.4,
    relative: bool = True,
    warmup: float = 0.15,
    head: GroupNames | None = None,
) -> Schedule:
    """Run `quick`, then `default`, then `quick` again. Requires `fine_tune`.

    The second and third parts run only if they are expected to lower the validation error.

    >>> [(phase.epochs, phase.wide, phase.if_it_pays) for phase in auto(["body", "head"]).phases]
    [(None, True, False), (None, False, True), (2, False, True), (None, True, True)]
    """
    (kernel_phase,) = quick(groups, head=head).phases
    epochs = check_count("epochs", epochs)
    fine_tuning = default(groups, epochs=epochs, lr=lr, top=top, relative=relative, warmup=warmup, head=head)
    conditional_phases = [
        dataclasses.replace(phase, if_it_pays=True) for phase in (*fine_tuning.phases, kernel_phase)
    ]
    return Schedule([kernel_phase, *conditional_phases])


def full(
    groups: Sequence[str],
    *,
    epochs: int = 4,
    lr: float | None = None,
    relative: bool = False,
    warmup: float = 0.15,
    solve: bool = False,
    head: GroupNames | None = None,
) -> Schedule:
    """Train all groups at the same learning rate (full fine-tuning).

    >>> full(["body", "head"], lr=0.1).phases[0].rates
    {'body': 0.1, 'head': 0.1}
    """
    depth = DepthLevels.from_groups(groups, head)
    return _build_uniform_schedule(depth, groups, epochs, lr, relative, warmup, solve)


def linear_probe(
    groups: Sequence[str],
    *,
    epochs: int = 4,
    lr: float | None = None,
    relative: bool = False,
    warmup: float = 0.15,
    solve: bool = False,
    head: GroupNames | None = None,
) -> Schedule:
    """Train only the head, on a frozen backbone. With `solve=True, epochs=0`, fit it without gradient steps.

    >>> linear_probe(["body", "head"], epochs=0, solve=True).phases
    (Phase({'head': 0.0}, solve=True),)
    """
    depth = DepthLevels.from_groups(groups, head)
    return _build_uniform_schedule(depth, depth.get_last_groups(1), epochs, lr, relative, warmup, solve)


def surgical(
    groups: Sequence[str],
    *,
    train: GroupNames | None = None,
    epochs: int = 4,
    lr: float | None = None,
    relative: bool = False,
    warmup: float = 0.15,
    solve: bool = False,
    head: GroupNames | None = None,
) -> Schedule:
    """Train only the groups in `train` (surgical fine-tuning): by default, the head and the group before it.

    >>> surgical(["stem", "body", "head"], train=["stem", "head"], lr=0.1).phases[0].rates
    {'stem': 0.1, 'head': 0.1}
    """
    depth = DepthLevels.from_groups(groups, head)
    trainable_groups = depth.get_last_groups(2) if train is None else select_groups("train", train, groups)
    return _build_uniform_schedule(depth, trainable_groups, epochs, lr, relative, warmup, solve)


def lora(
    groups: Sequence[str],
    *,
    adapters: GroupNames | None = None,
    epochs: int = 4,
    lr: float | None = None,
    relative: bool = False,
    warmup: float = 0.15,
    solve: bool = False,
    head: GroupNames | None = None,
) -> Schedule:
    """Train the LoRA adapters and the head at the same learning rate.

    Args:
        adapters: the adapters' groups. Defaults to "adapters" and any group that starts with "adapters/".
        head: defaults to the last group that is not an adapter. `head=[]` trains only the adapters.

    Returns:
        A schedule of one phase, or of two with `solve=True`.

    >>> lora(["adapters", "body", "head"], lr=0.1).phases[0].rates
    {'adapters': 0.1, 'head': 0.1}
    """
    check_group_sequence(groups)
    if adapters is None:
        adapters = _find_adapter_groups(groups)
    adapter_groups = select_groups("adapters", adapters, groups)
    base_groups = [group for group in groups if group not in adapter_groups]
    if head in ([], ()) or not base_groups:
        if solve:
            raise InputError(
                "solve=True requires a head, but there is none. Set `head`, or pass solve=False."
            )
        depth = DepthLevels.from_groups(groups)
        return _build_uniform_schedule(depth, adapter_groups, epochs, lr, relative, warmup, solve)
    if head is None:
        # Slicing `groups`, unlike filtering it, preserves the metadata of a `PartiallyOrderedGroups`.
        groups_up_to_head = groups[: groups.index(base_groups[-1]) + 1]
        head = DepthLevels.from_groups(groups_up_to_head).get_last_groups(1)
    depth = DepthLevels.from_groups(groups, head)
    trainable_groups = [*adapter_groups, *depth.get_last_groups(1)]
    return _build_uniform_schedule(depth, trainable_groups, epochs, lr, relative, warmup, solve)


def discriminative(
    groups: Sequence[str],
    *,
    epochs: int = 4,
    lr: float | None = None,
    decay: float = 0.75,
    relative: bool = False,
    warmup: float = 0.15,
    solve: bool = False,
    head: GroupNames | None = None,
) -> Schedule:
    """Train all groups with layer-wise learning rate decay: each at `decay` times the next group's.

    >>> discriminative(["stem", "body", "head"], lr=1.0, decay=0.5).phases[0].rates
    {'stem': 0.25, 'body': 0.5, 'head': 1.0}
    """
    learning_rates = discriminative_rates(groups, _resolve_learning_rate(lr, relative), decay, head)
    depth = DepthLevels.from_groups(groups, head)
    return Schedule(_build_phases(depth, [learning_rates], epochs, relative, solve, WarmupLinear(warmup)))


def lp_ft(
    groups: Sequence[str],
    *,
    epochs: int = 4,
    lr: float | None = None,
    probe: float = 0.25,
    phase_decay: float = 0.3,
    relative: bool = False,
    warmup: float = 0.15,
    solve: bool = False,
    head: GroupNames | None = None,
) -> Schedule:
    """Run linear probing, then full fine-tuning (LP-FT).

    The head trains at `lr` for the fraction `probe` of the epochs, and then all groups train at
    `phase_decay * lr`. With `solve=True`, fitting the head replaces the probing phase. With `epochs=1`, the
    two phases split the steps of that epoch.

    >>> [(phase.epochs, phase.rates) for phase in lp_ft(["body", "head"], lr=1.0).phases]
    [(1, {'head': 1.0}), (3, {'body': 0.3, 'head': 0.3})]
    """
    lr = _resolve_learning_rate(lr, relative)
    epochs = check_count("epochs", epochs)
    probe = check_number("probe", probe, positive=True, below=1)
    fine_tuning_lr = lr * check_number("phase_decay", phase_decay)
    depth = DepthLevels.from_groups(groups, head)
    fine_tuning = _build_uniform_schedule(depth, groups, epochs, fine_tuning_lr, relative, warmup, solve)
    if solve:
        return fine_tuning
    probing = _build_uniform_schedule(depth, depth.get_last_groups(1), epochs, lr, relative, warmup, solve)
    probe_epochs = probe if epochs == 1 else min(max(1, round(probe * epochs)), epochs - 1)
    return Schedule(
        [
            dataclasses.replace(probing.phases[0], epochs=probe_epochs),
            dataclasses.replace(fine_tuning.phases[0], epochs=epochs - probe_epochs),
        ]
    )


def gradual_unfreeze(
    groups: Sequence[str],
    *,
    epochs: int = 6,
    lr: float | None = None,
    per_phase: int = 1,
    decay: float = 0.75,
    phase_decay: float = 0.8,
    patience: int | None = None,
    metric: str = "loss",
    min_delta: float = 0.0,
    relative: bool = False,
    warmup: float = 0.15,
    solve: bool = False,
    head: GroupNames | None = None,
) -> Schedule:
    """Train the head, then unfreeze `per_phase` more groups in each phase (gradual unfreezing).

    If `epochs` is too small for that many phases, each phase unfreezes more groups. `decay` is the layer-wise
    learning rate decay, and each new phase multiplies all learning rates by `phase_decay`. With `patience`,
    each phase stops early as `Plateau(metric, patience, min_delta)` specifies. Its length is then unknown, so
    its learning rates are constant.

    >>> for phase in gradual_unfreeze(["stem", "body", "head"], lr=1.0, decay=0.5, phase_decay=0.5).phases:
    ...     print(phase.epochs, phase.rates)
    2 {'head': 1.0}
    2 {'body': 0.25, 'head': 0.5}
    2 {'stem': 0.0625, 'body': 0.125, 'head': 0.25}
    """
    lr = _resolve_learning_rate(lr, relative)
    phase_decay = check_number("phase_decay", phase_decay)
    depth = DepthLevels.from_groups(groups, head)
    level_counts = _compute_level_counts(len(depth), per_phase, epochs)
    decay = check_number("decay", decay)
    phase_learning_rates = [
        depth.compute_learning_rates(lr * phase_decay**index, decay, level_count)
        for index, level_count in enumerate(level_counts)
    ]
    if patience is None:
        curve = WarmupLinear(warmup)
        return Schedule(_build_phases(depth, phase_learning_rates, epochs, relative, solve, curve))
    until = Plateau(metric, patience, min_delta)
    return Schedule(_build_phases(depth, phase_learning_rates, epochs, relative, solve, until=until))


def freeze_out(
    groups: Sequence[str],
    *,
    epochs: int = 4,
    lr: float | None = None,
    per_phase: int = 1,
    relative: bool = False,
    warmup: float = 0.15,
    solve: bool = False,
    head: GroupNames | None = None,
) -> Schedule:
    """Train all groups, then freeze `per_phase` more from the input in each phase, down to the head.

    If `epochs` is too small for that many phases, each phase freezes more groups. A single warmup and decay
    spans the entire run.

    >>> [list(phase.rates) for phase in freeze_out(["stem", "body", "head"]).phases]
    [['stem', 'body', 'head'], ['body', 'head'], ['head']]
    """
    depth = DepthLevels.from_groups(groups, head)
    unfreeze_counts = _compute_level_counts(len(depth), per_phase, epochs)
    level_counts = [len(depth), *(len(depth) + 1 - count for count in unfreeze_counts[1:])]
    phase_learning_rates = [
        dict.fromkeys(depth.get_last_groups(count), _resolve_learning_rate(lr, relative))
        for count in level_counts
    ]
    return Schedule(_build_phases(depth, phase_learning_rates, epochs, relative, solve), WarmupLinear(warmup))


def _find_adapter_groups(groups: Sequence[str]) -> list[str]:
    adapter_groups = [group for group in groups if group.split("/")[0] == ADAPTER_GROUP]
    if not adapter_groups:
        raise InputError(
            f"There is no group {ADAPTER_GROUP!r}. Call flaxtune.add_lora and label the adapters, as in "
            f"by_path({{{ADAPTER_GROUP!r}: nnx.LoRAParam, ...}}), or name their groups with `adapters`."
        )
    return adapter_groups


def _build_uniform_schedule(
    depth: DepthLevels,
    trainable_groups: Sequence[str],
    epochs: int,
    lr: float | None,
    relative: bool,
    warmup: float,
    solve: bool,
) -> Schedule:
    """Return a schedule that trains `trainable_groups` at the same learning rate."""
    lr = _resolve_learning_rate(lr, relative)
    learning_rates = {group: lr for group in depth.groups if group in trainable_groups}
    return Schedule(_build_phases(depth, [learning_rates], epochs, relative, solve, WarmupLinear(warmup)))


def _resolve_learning_rate(lr: float | None, relative: bool) -> float:
    if lr is None:
        return DEFAULT_RELATIVE_LR if relative else DEFAULT_LR
    return check_number("lr", lr)


def _compute_level_counts(level_count: int, per_phase: int, epochs: int) -> list[int]:
    """Return the number of trainable levels in each phase, increasing from 1 to `level_count`.

    There is at most one phase per epoch, unless `epochs` is 1.
    """
    counts = [*range(1, level_count, check_count("per_phase", per_phase)), level_count]
    max_phase_count = MAX_PHASES_IN_ONE_EPOCH if check_count("epochs", epochs) == 1 else epochs
    if len(counts) <= max_phase_count:
        return counts
    interval_count = max_phase_count - 1
    return [1 + (level_count - 1) * index // interval_count for index in range(interval_count)] + [
        level_count
    ]


def _build_phases(
    depth: DepthLevels,
    phase_learning_rates: Sequence[Mapping[str, float]],
    epochs: int,
    relative: bool,
    solve: bool,
    curve: WarmupLinear | None = None,
    until: Plateau | None = None,
) -> list[Phase]:
    """Return a phase for each of `phase_learning_rates`, after one that fits the head if `solve` is true.

    `epochs` is split evenly among them, and the last phases get the remainder.
    """
    check_count("epochs", epochs, minimum=0 if solve else 1)
    phase_count = len(phase_learning_rates)
    phase_lengths: list[float] = [(epochs + index) // phase_count for index in range(phase_count)]
    if epochs < phase_count:
        phase_lengths = [epochs / phase_count] * phase_count
    head_fitting_phases = [Phase(dict.fromkeys(depth.get_last_groups(1), 0), solve=True)] if solve else []
    return head_fitting_phases + [
        Phase(learning_rates, length, curve=curve, until=until, relative=relative)
        for learning_rates, length in zip(phase_learning_rates, phase_lengths, strict=True)
        if length
    ]
