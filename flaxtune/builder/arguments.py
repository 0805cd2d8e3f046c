"""The keyword arguments of `fine_tune` and the other entry points: settings, and Python objects."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypedDict, runtime_checkable

from flax import nnx

from flaxtune.config.schedule_spec import FUNCTION_PLACEHOLDER
from flaxtune.config.schema import Config, parse_config
from flaxtune.core.labels import LabelFn
from flaxtune.core.multi_group import OptimizerFactory
from flaxtune.core.schedule import Schedule
from flaxtune.data.settings import Augment, Budget, Reading, Splitting
from flaxtune.errors import InputError
from flaxtune.execution.staged_model import hash_arrays, split_module
from flaxtune.heads.kernel_ridge import KernelHeadModel
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.inputs.base import Inputs
from flaxtune.models.provenance import get_origin
from flaxtune.storage.model_spec import ModelSpec
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.tasks.base import Loss, Task
from flaxtune.tasks.metrics.metric import Metric, parse_custom_metrics

Location = str | os.PathLike[str]


@runtime_checkable
class OpenedRun(Protocol):
    """The part of `flaxtune.Run` that a warm start reads."""

    folder: Path
    model_spec: ModelSpec

    @property
    def backbone(self) -> Any: ...


Model = Location | OpenedRun | nnx.Module


class Settings(TypedDict, total=False):
    """The settings that `fine_tune`, `plan`, `lr_find` and `compare` take as keywords."""

    task: Literal["classification", "multilabel", "regression", "custom"] | Task
    target: str | Sequence[str]
    loss: Loss
    metrics: Mapping[str, Callable[[Any, Any], Any]] | Sequence[Metric]
    select: str
    calibrate: bool
    class_weights: Literal["balanced"] | Mapping[str, float] | None
    label_smoothing: float

    inputs: Inputs
    image_size: int | str | tuple[int, int]
    crop_mode: Literal["squash", "center"]
    crop_pct: float
    value_range: tuple[float, float]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    max_tokens: int
    reading: Reading | Mapping[str, Any]
    split: Splitting | Mapping[str, Any]
    augment: Augment | Mapping[str, Any]

    schedule: str | Schedule | Mapping[str, Any] | Sequence[Mapping[str, Any]]
    epochs: int
    minutes: float
    more_epochs: Sequence[int]
    lr: float
    rate_factor: float
    groups: Sequence[str] | Mapping[str, str | Sequence[str]]
    labels: LabelFn
    keep_head: bool
    drop_classes: Literal["absent"] | Sequence[str]

    seed: int
    batch_size: int
    accumulate: int
    optimizer: Literal["adamw", "sgd", "lion"] | OptimizerFactory
    betas: tuple[float, float]
    weight_decay: float
    clip_norm: float | None
    l2_sp: float
    weight_average: float | None
    lora: Mapping[str, Any] | None
    dropout: float
    batch_norm: Literal["auto", "fixed", "adapt"]
    head_penalty: float | None
    precision: Literal["auto", "f32", "bf16"]

    budget: Budget | Mapping[str, float]
    deterministic: bool
    shard_weights: bool
    cache: bool
    save_minutes: float
    tensorboard: bool
    distributed: Mapping[str, Any] | None
    compare: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class PythonObjects:
    """The arguments that are Python objects, which a config can only name."""

    data: Any = None
    model: Any = None
    labels: LabelFn | None = None
    loss: Loss | None = None
    metrics: tuple[Metric, ...] = ()
    optimizer: OptimizerFactory | None = None
    task: Task | None = None
    inputs: Inputs | None = None


class RunOptions(NamedTuple):
    """Options for a run that is one of several in a process, as in a comparison. No config sets them.

    Attributes:
        allow_unused_settings: accept a setting that only this run's schedule or data ignores.
        ignore_compile_time: resolve `precision: auto` as if compilation were free, as other runs reuse it.
        use_estimated_time: record the estimated duration of the work, which unlike the wall-clock time does
            not depend on what earlier runs have cached.
    """

    allow_unused_settings: bool = False
    ignore_compile_time: bool = False
    use_estimated_time: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """Everything that a caller asks for."""

    config: Config
    objects: PythonObjects = dataclasses.field(default_factory=PythonObjects)
    options: RunOptions = dataclasses.field(default_factory=RunOptions)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "Request":
        """Return this request with `overrides` applied to its config."""
        return dataclasses.replace(self, config=self.config.with_overrides(overrides))


def parse_arguments(config_file: Location | None, settings: Mapping[str, Any], **arguments: Any) -> Request:
    """Separate the Python objects from the settings, and validate both.

    Args:
        config_file: a YAML file of settings, which the others override.
        settings: the keyword arguments of `Settings`.
        **arguments: `data`, `model` and `out`, each of which may be None.
    """
    values = dict(settings) | {key: value for key, value in arguments.items() if value is not None}
    objects = {key: values.pop(key, None) for key in ("labels", "loss", "inputs")}
    for key in ("labels", "loss"):
        if objects[key] is not None and not callable(objects[key]):
            raise InputError(f"`{key}` is a Python function, for flaxtune.fine_tune. It is no setting.")
    if not isinstance(objects["inputs"], Inputs | None):
        raise InputError("`inputs` is an instance of a subclass of flaxtune.Inputs. It is no setting.")
    objects["metrics"] = parse_custom_metrics(values.pop("metrics", ()))
    if isinstance(values.get("task"), Task):
        objects["task"] = values["task"]
        values["task"] = objects["task"].name
    if isinstance(values.get("optimizer"), tuple):
        raise InputError(
            "optimizer is a function from a learning rate to an optimizer: optax.adam, not optax.adam(1e-3)."
        )
    if callable(values.get("optimizer")):
        objects["optimizer"] = values["optimizer"]
        values["optimizer"] = FUNCTION_PLACEHOLDER
    if _is_object(values.get("model", "")):
        values["model"] = _get_directory_or_module(values["model"])
    for key in ("data", "model"):
        if _is_object(values.get(key, "")):
            objects[key] = values[key]
            values[key] = f"python:{type(objects[key]).__name__}"
    config = parse_config(config_file, values)
    for key in ("data", "model", "optimizer"):
        if (getattr(config, key) or "").startswith("python:") and objects.get(key) is None:
            raise InputError(f"This config's {key} was a Python object. Pass it to flaxtune.fine_tune again.")
    return Request(config, PythonObjects(**objects))


def _is_object(value: Any) -> bool:
    return not isinstance(value, str | int | os.PathLike)


def _get_directory_or_module(model: Any) -> Path | nnx.Module:
    """Return the run directory that fully describes `model`, if there is one, and otherwise the module."""
    if isinstance(model, OpenedRun):
        return model.folder if model.model_spec.architecture else model.backbone
    if not isinstance(model, nnx.Module):
        raise InputError(
            f"model is a name, a directory, a run or an nnx.Module, not a {type(model).__name__}."
        )
    module = model.backbone if isinstance(model, KernelHeadModel) else model
    origin = get_origin(module)
    return origin if origin and _is_stored_model(module, RunDirectory(origin)) else module


def _is_stored_model(module: nnx.Module, directory: RunDirectory) -> bool:
    """Return whether `module` has the structure and the weights of the run in `directory`."""
    if not (directory.has_run and (spec := directory.read_model_spec()).architecture):
        return False
    graphdef, weights, _ = split_module(module)
    stored_graphdef, stored_weights, _ = split_module(TrainedModel(directory, None, spec).create_backbone())
    return graphdef == stored_graphdef and hash_arrays(weights) == hash_arrays(stored_weights)
