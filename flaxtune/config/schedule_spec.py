"""The `schedule` setting: parsing it, building its schedule, and serializing that."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flaxtune.core import curves, presets
from flaxtune.core.checks import check_groups
from flaxtune.core.rates import LearningRate
from flaxtune.core.schedule import Phase, Plateau, Schedule
from flaxtune.errors import InputError, format_close_matches

FUNCTION_PLACEHOLDER = "python:function"  # stands for a function, which a config cannot hold
CURVES = {
    "warmup_linear": curves.WarmupLinear,
    "warmup_cosine": curves.WarmupCosine,
    "slanted_triangle": curves.SlantedTriangle,
}


@dataclasses.dataclass(frozen=True)
class PresetSpec:
    """The name of a function in `presets`, and keyword arguments for it."""

    name: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def with_defaults(self, **defaults: Any) -> "PresetSpec":
        """Return a copy that also has each of the `defaults` that `options` lacks."""
        return PresetSpec(self.name, {**defaults, **self.options})


ScheduleSpec = PresetSpec | Schedule


def parse_schedule_spec(value: Any) -> ScheduleSpec:
    """Parse a preset's name, a dict with `preset` and its options, a list of phases, or a dict with `phases`.

    >>> parse_schedule_spec({"preset": "full", "warmup": 0.1})
    PresetSpec(name='full', options={'warmup': 0.1})
    """
    if isinstance(value, ScheduleSpec):
        return value
    if isinstance(value, str):
        value = {"preset": value}
    fields = _require_dict({"phases": value} if isinstance(value, list) else value, "schedule")
    if "phases" not in fields:
        name = fields.pop("preset", "default")
        if name not in presets.__all__:
            names = format_close_matches(str(name), presets.__all__, n=len(presets.__all__))
            raise InputError(f"There is no schedule {name!r}. The presets are {names}.")
        return PresetSpec(name, fields)
    if not isinstance(fields["phases"], list):
        raise InputError("A schedule's phases are a list: start each with `- rates:`.")
    phases = [_parse_phase(phase, f"phase {index}") for index, phase in enumerate(fields["phases"])]
    arguments = fields | {"phases": phases, "curve": _parse_curve(fields.get("curve"))}
    return _call_with_settings(Schedule, "the schedule", arguments)


def build_schedule(
    spec: ScheduleSpec,
    groups: Sequence[str],
    *,
    epochs: int | None = None,
    lr: float | None = None,
    rate_factor: float = 1.0,
) -> Schedule:
    """Return the schedule of `spec` for `groups`, with every learning rate multiplied by `rate_factor`.

    `epochs` and `lr` are the top-level settings of those names, which only a preset accepts.
    """
    shortcuts = {key: value for key, value in {"epochs": epochs, "lr": lr}.items() if value is not None}
    if isinstance(spec, PresetSpec):
        if duplicates := sorted(spec.options.keys() & shortcuts.keys()):
            raise InputError(f"`{duplicates[0]}` is given both under `schedule` and by itself. Keep one.")
        preset = getattr(presets, spec.name)
        schedule = _call_with_settings(
            preset, f"the schedule {spec.name}", {**spec.options, **shortcuts}, groups
        )
    elif shortcuts:
        raise InputError(
            f"`{next(iter(shortcuts))}` adjusts a preset. This schedule's phases give their own."
        )
    else:
        schedule = spec
    phases = []
    for phase in schedule.phases:
        check_groups(phase.rates, groups)
        phases.append(dataclasses.replace(phase, rates=_scale_rates(phase.rates, rate_factor)))
    return Schedule(phases, schedule.curve)


def serialize_schedule(value: Any) -> Any:
    """Return a schedule, or a part of one, as the plain data that `parse_schedule_spec` reads."""
    if isinstance(value, PresetSpec):
        return {"preset": value.name} | serialize_schedule(value.options)
    curve_name = next((name for name, curve_type in CURVES.items() if curve_type is type(value)), None)
    if curve_name or isinstance(value, Schedule | Phase | Plateau):
        fields = {"name": curve_name}
        fields |= {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {
            key: serialize_schedule(item)
            for key, item in fields.items()
            if item is not None and item is not False
        }
    if hasattr(value, "items"):
        return {key: serialize_schedule(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [serialize_schedule(item) for item in value]
    return FUNCTION_PLACEHOLDER if callable(value) else value


def _scale_rates(rates: Mapping[str, LearningRate], factor: float) -> Mapping[str, LearningRate]:
    def scale_rate(rate: LearningRate) -> LearningRate:
        return (lambda step: factor * rate(step)) if callable(rate) else float(f"{factor * rate:.12g}")

    return rates if factor == 1 else {group: scale_rate(rate) for group, rate in rates.items()}


def _parse_phase(value: Any, description: str) -> Phase:
    fields: dict[str, Any] = {"rates": {}} | _require_dict(value, description)
    fields["curve"] = _parse_curve(fields.get("curve"))
    if fields.get("until") is not None:
        plateau_fields = _require_dict(fields["until"], "until")
        fields["until"] = _call_with_settings(Plateau, f"`until` in {description}", plateau_fields)
    return _call_with_settings(Phase, description, fields)


def _parse_curve(value: Any) -> curves.Curve | None:
    if value is None:
        return None
    fields = _require_dict({"name": value} if isinstance(value, str) else value, "curve")
    name = str(fields.pop("name", None))
    if name not in CURVES:
        raise InputError(f"There is no curve {name!r}. The curves are {format_close_matches(name, CURVES)}.")
    return _call_with_settings(CURVES[name], f"the curve {name}", fields)


def _require_dict(value: Any, description: str) -> dict[str, Any]:
    """Return a copy of `value`, which must be a dict."""
    if not isinstance(value, dict):
        raise InputError(f"The {description} is {value!r:.80}; expected keys and values.")
    return dict(value)


def _call_with_settings(
    function: Callable[..., Any], description: str, settings: dict[str, Any], *args: Any
) -> Any:
    """Call `function(*args, **settings)`, and report an unknown or invalid setting as an InputError."""
    parameters = dict(list(inspect.signature(function).parameters.items())[len(args) :])
    for key, value in settings.items():
        if key not in parameters:
            suggestion = format_close_matches(key, parameters, n=1)
            raise InputError(f"There is no setting {key!r} in {description}. The nearest is {suggestion}.")
        if isinstance(parameters[key].default, bool) and not isinstance(value, bool):
            raise InputError(f"In {description}, {key} is {value!r}; it must be true or false.")
    try:
        return function(*args, **settings)
    except (InputError, TypeError) as error:
        raise InputError(f"In {description}: {error}") from None
