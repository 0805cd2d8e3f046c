"""The settings of a run, and how those of a file, the command line and Python are merged."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)

from flaxtune.config import yaml_io
from flaxtune.config.messages import format_validation_error, list_section_keys
from flaxtune.config.schedule_spec import (
    PresetSpec,
    ScheduleSpec,
    build_schedule,
    parse_schedule_spec,
    serialize_schedule,
)
from flaxtune.core.schedule import Schedule
from flaxtune.data.settings import Augment, Budget, Preprocess, Reading, Size, Splitting, parse_size
from flaxtune.errors import InputError
from flaxtune.system.atomic_files import parse_local_path

# These change a run's duration or logging and never its result, so a resumed run may differ in them.
RESUME_EXEMPT_KEYS = {
    "budget",
    "cache",
    "save_minutes",
    "tensorboard",
    "distributed",
    "deterministic",
    "shard_weights",
}

ChannelValues = tuple[float, float, float]
Fraction = Annotated[float, Field(ge=0, lt=1)]
ScheduleField = Annotated[
    ScheduleSpec, PlainValidator(parse_schedule_spec), PlainSerializer(serialize_schedule)
]


class ConfigSection(BaseModel):
    """Immutable settings that reject unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
        arbitrary_types_allowed=True,
    )


class ClusterConfig(ConfigSection):
    """Arguments of `jax.distributed.initialize`. Under Slurm or on a TPU pod, JAX detects them all."""

    coordinator_address: str | None = None
    num_processes: int | None = Field(default=None, ge=1)
    process_id: int | None = Field(default=None, ge=0)
    local_device_ids: list[int] | None = None
    coordinator_bind_address: str | None = None
    cluster_detection_method: str | None = None
    heartbeat_timeout_seconds: int = Field(default=100, ge=1)


class LoraConfig(ConfigSection):
    """The low-rank adapters that a run adds. `layers` has globs, and defaults to all but the head."""

    rank: int = Field(default=8, ge=1)
    alpha: float | None = Field(default=None, gt=0)
    layers: list[str] | None = Field(default=None, min_length=1)


class GridConfig(ConfigSection):
    """The runs of a comparison."""

    schedules: list[Any] | dict[str, Any] = Field(default=["full"], min_length=1)
    seeds: int = Field(default=3, ge=1)
    data: list[str] | dict[str, dict[str, Any]] | None = None
    rates: list[float] | None = Field(default=None, min_length=1)
    rate_factors: list[float] = Field(default=[0.3, 1.0, 3.0], min_length=1)
    further_rates: int = Field(default=2, ge=0)  # the maximum that a search adds beyond its best edge


class TrainingSettings(ConfigSection):
    """The settings that the trainer reads, apart from the schedule."""

    seed: int = Field(default=0, ge=0, lt=2**31)
    batch_size: int = Field(default=32, ge=1)
    accumulate: int = Field(default=1, ge=1)
    optimizer: Literal["adamw", "sgd", "lion", "python:function"] = "adamw"
    betas: tuple[Fraction, Fraction] = (0.7, 0.95)
    weight_decay: float = Field(default=0.01, ge=0)
    clip_norm: float | None = Field(default=None, gt=0)
    l2_sp: float = Field(default=0.0, ge=0)
    weight_average: float | None = Field(default=None, gt=0, lt=1)
    batch_norm: Literal["auto", "fixed", "adapt"] = "auto"
    head_penalty: float | None = Field(default=None, gt=0)
    select: str = "auto"
    calibrate: bool = True
    more_epochs: list[Annotated[int, Field(ge=1)]] = []
    minutes: float | None = Field(default=None, gt=0)
    precision: Literal["auto", "f32", "bf16"] = "auto"
    deterministic: bool = True
    shard_weights: bool = False
    cache: bool = True
    save_minutes: float = Field(default=10.0, ge=0)

    @model_validator(mode="after")
    def _check_microbatch_size(self) -> Self:
        if "batch_size" in self.model_fields_set and self.batch_size % self.accumulate:
            raise ValueError(f"accumulate ({self.accumulate}) must divide batch_size ({self.batch_size})")
        return self


class Config(TrainingSettings):
    """The settings as the user requests them. `model_fields_set` names those that were provided."""

    data: str | None = None
    model: str = "timm/resnet18.tv_in1k"
    out: str | None = None
    task: str | None = None
    target: tuple[str, ...] | None = None
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    class_weights: Literal["balanced"] | dict[str, float] | None = None
    schedule: ScheduleField = PresetSpec("default")
    epochs: int | None = Field(default=None, ge=0)
    lr: float | None = Field(default=None, gt=0)
    rate_factor: float = Field(default=1.0, gt=0)
    groups: list[str] | dict[str, str | list[str]] | None = None
    lora: LoraConfig | None = None
    dropout: float = Field(default=0.0, ge=0, lt=1)
    keep_head: bool = True
    drop_classes: Literal["absent"] | list[str] | None = None
    image_size: Size | None = None
    crop_mode: Literal["squash", "center"] | None = None
    crop_pct: float | None = None
    value_range: tuple[float, float] | None = None
    mean: ChannelValues | None = None
    std: ChannelValues | None = None
    max_tokens: int | None = Field(default=None, ge=4)
    reading: Reading = Reading()
    split: Splitting = Splitting()
    augment: Augment = Augment()
    budget: Budget = Budget()
    tensorboard: bool = False
    distributed: ClusterConfig | None = None
    compare: GridConfig | None = None

    @field_validator("target", mode="before")
    @classmethod
    def _parse_target_columns(cls, target: Any) -> Any:
        names = [name.strip() for name in str(target).split(",")] if isinstance(target, str | int) else target
        if isinstance(names, list | tuple) and (not names or len(set(names)) < len(names)):
            raise ValueError("name each column once")
        return names

    @field_validator("image_size", mode="before")
    @classmethod
    def _parse_image_size(cls, size: Any) -> Size | None:
        return None if size is None else Preprocess(parse_size(size)).size

    @field_validator("data", "model", "out")
    @classmethod
    def _expand_local_path(cls, path: str | None) -> str | None:
        if path:
            parse_local_path(path)  # raises for a URL
        return path and os.path.expanduser(path)

    @property
    def preset(self) -> PresetSpec | None:
        """The schedule, unless its phases are explicit."""
        return self.schedule if isinstance(self.schedule, PresetSpec) else None

    def build_schedule(self, groups: Sequence[str]) -> Schedule:
        """Return the schedule for a model with `groups`."""
        return build_schedule(
            self.schedule, groups, epochs=self.epochs, lr=self.lr, rate_factor=self.rate_factor
        )

    def with_overrides(self, overrides: Mapping[str, Any]) -> "Config":
        """Return a validated copy with `overrides`, whose keys may be dotted."""
        return parse_config(None, {key: getattr(self, key) for key in self.model_fields_set}, overrides)


class ResolvedConfig(Config):
    """The settings that a run uses, with every default that depends on its data or model filled in."""

    task: str
    precision: Literal["f32", "bf16"]


def parse_config(file: str | os.PathLike[str] | None, *layers: Mapping[str, Any]) -> Config:
    """Return the settings in `file`, overridden by each layer in turn.

    A dotted key, such as "augment.crop", names a nested setting.
    """
    settings: dict[str, Any] = {}
    for layer in [yaml_io.read_yaml(os.fspath(file)) if file else {}, *layers]:
        for key, value in layer.items():
            _merge_setting(
                settings, key.split("."), os.fspath(value) if isinstance(value, os.PathLike) else value
            )
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        messages = [format_validation_error(details, Config) for details in error.errors()]
        raise InputError("\n".join(dict.fromkeys(messages))) from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse the KEY=VALUE arguments of `--set`.

    >>> parse_assignments(["lr=1e-3", "augment.turns=true"])
    {'lr': 0.001, 'augment.turns': True}
    """
    settings = {}
    for assignment in assignments:
        key, equals_sign, value = assignment.partition("=")
        if not equals_sign:
            raise InputError(f"--set {key} lacks a value. Write --set KEY=VALUE.")
        settings[key.strip()] = yaml_io.parse_yaml(value, f"--set {key}")
    return settings


def _merge_setting(settings: dict[str, Any], key_path: list[str], value: Any) -> None:
    """Set the value at `key_path`. A dict for a section updates that section's keys and keeps the others."""
    key, *nested_keys = key_path
    if not nested_keys and not (isinstance(value, dict) and list_section_keys(Config, key)):
        settings[key] = value
        return
    section = settings.get(key)
    if key == "schedule":
        section = serialize_schedule(section) if isinstance(section, PresetSpec) else section
        if isinstance(section, str | None):
            section = {"preset": section or "default"}
        elif isinstance(section, list):
            section = {"phases": section}
    settings[key] = dict(section if isinstance(section, dict) else getattr(section, "__dict__", {}))
    if nested_keys:
        _merge_setting(settings[key], nested_keys, value)
    else:
        settings[key].update(value)
